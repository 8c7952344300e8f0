"""Every private Lightning name that prunekit uses, each with the reason that no public one serves."""


def is_lightning(value: object, *class_names: str) -> bool:
    """`isinstance` by name, for a class that exists in both Lightning packages."""
    return any(
        base.__name__ in class_names and base.__module__.startswith(("lightning.", "pytorch_lightning."))
        for base in type(value).__mro__
    )


def is_users_method(module: object, name: str) -> bool:
    """Lightning's `is_overridden` is not public, and knows one of the two packages."""
    return not getattr(module, name).__module__.startswith(("lightning.", "pytorch_lightning."))
