"""Plug-ins that run engines on libmla. Each imports its engine, and libmla imports none of them."""

from importlib.metadata import version


def require_version(engine: str, supported: str) -> None:
    """Raises unless the installed engine is a release of `supported`, such as "0.36"."""
    found = version(engine)
    if found.split(".")[:2] != supported.split("."):
        raise RuntimeError(
            f"libmla's plug-in is for {engine} {supported}, and {engine} {found} is installed; "
            f"install that release with: pip install '{engine}=={supported}.*'"
        )


def refuse(engine: str, settings: dict[str, object]) -> None:
    """Raises if any of the settings is in use, which is when its value is true."""
    used = [name for name, value in settings.items() if value]
    if used:
        raise ValueError(
            f"libmla's plug-in for {engine} does not support {', '.join(used)}; change that, or "
            "choose another attention back end"
        )
