"""Tells the code of installed packages from the user's own."""


def is_installed_file(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file
