"""Names the C libraries in the wheel as the linker and the loader expect. The rest is in pyproject.toml."""

from pathlib import Path

from setuptools import setup
from setuptools_rust import Binding, RustExtension, build_rust

FILE_NAMES = {"libgpusluice": "libgpusluice.so", "libcufile": "libcufile.so.0"}


class BuildRust(build_rust):
    def get_dylib_ext_path(self, ext: RustExtension, target_fname: str) -> str:
        path = Path(super().get_dylib_ext_path(ext, target_fname))
        return str(path.with_name(FILE_NAMES[path.name.split(".")[0]]) if ext.binding == Binding.NoBinding else path)


setup(cmdclass={"build_rust": BuildRust})
