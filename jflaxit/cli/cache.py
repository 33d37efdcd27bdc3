"""Keeps the command's compiled programs from one call to the next."""

import os
import platform
import shutil
import warnings

import platformdirs

_MOST_BYTES = 256 << 20


def use_compilation_cache() -> None:
    """Call it before JAX is imported. A cache that the user has set up is left alone."""
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    # One for each host, since hosts that share a home folder may not share an instruction set.
    folder = platformdirs.user_cache_path("jflaxit") / f"compiled-{platform.node()}"
    try:
        if sum(path.stat().st_size for path in folder.glob("*")) > _MOST_BYTES:
            shutil.rmtree(folder)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    # JAX compiles anew what it cannot read, such as a file that a kill has cut short.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
