# Lets a LightningCLI of your own load a pruned ckpt_path; prunekit's adds this by itself.
#   python main.py test -c recipe.yaml -c restore_pruned.yaml --ckpt_path pruned.ckpt
trainer:
  callbacks+:
    - class_path: prunekit.RestorePrunedCallback
