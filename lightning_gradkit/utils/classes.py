"""Recognising classes without importing them."""


def is_a(instance: object, *class_names: str) -> bool:
    """`isinstance` by class name, for optional libraries and for Lightning's two copies of every class."""
    return any(base.__name__ in class_names for base in type(instance).__mro__)
