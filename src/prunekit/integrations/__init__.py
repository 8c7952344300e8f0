"""What is particular to another library: one module each, named after that library's package.

`utils/libraries.py` imports a module when a model of its library is met, and looks for these optional functions:

- `convert_weights(model, weights)`: the weights of a file that the library saved, under the model's own keys.
- `build(model_class, config)`: an untrained model from the `config.json` of its folder, with no download.
- `settings(model, config)`: the settings that decide what a model computes, as that file and as this model have them.
- `folds_children(module)`: whether it folds its children into one layer for deployment, and so needs them all.
- `after_resize(model, is_dense)`: update what the library records about a model that has been cut, or made dense again.
- `side_work(module)`: what must still be done in each call once this module has been removed, or None. See `SideWork`.
"""
