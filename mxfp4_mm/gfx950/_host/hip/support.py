"""What builds are linked with. Each part is made once, when first needed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from ..current import not_emulated
from ..torch_device import PROPERTIES
from .toolchain import AMD, NATIVE, SHARED, ToolError, cached, clang, device_clang, zig, zig_folder

# Each string's files can be compiled as one. Exceptions and `new` come from libstdc++.
_LIBCXX = (
    """algorithm any atomic barrier call_once chrono condition_variable fstream functional future
    hash ios ios.instantiations iostream locale memory memory_resource mutex new_helpers optional
    ostream print random regex shared_mutex stdexcept string system_error thread valarray variant
    vector verbose_abort filesystem/directory_entry filesystem/directory_iterator filesystem/path
    filesystem/filesystem_clock filesystem/filesystem_error filesystem/operations""",
    "charconv error_category ryu/d2fixed ryu/d2s ryu/f2s",
    "condition_variable_destructor mutex_destructor",
)
_LIBCXX_DEFINES = (
    *("-D_LIBCPP_BUILDING_LIBRARY", "-D_LIBCPP_SHARED_PTR_DEFINE_LEGACY_INLINE_FUNCTIONS"),
    *("-DLIBSTDCXX", "-DLIBC_NAMESPACE=llvm_libc"),
)


def device_libraries() -> list[Path]:
    """Bitcode, in the order of linking: the first definition of a function wins."""

    def make(scratch: Path, _: Path) -> None:
        options = ("-Xclang", "-disable-llvm-passes", "-Xclang", "-mcode-object-version=none")
        sources = NATIVE / "printing.c", NATIVE / "settings.c"
        device_clang(scratch, "-O1", *options, "-emit-llvm", "-c", *sources)

    own = _built("device libraries", ["printing.bc", "settings.bc"], make)
    return [own / "printing.bc", AMD / "lib/ocml.bc", AMD / "lib/ockl.bc", own / "settings.bc"]


def start_up(program: bool = False) -> list[str | Path]:
    """The linker's arguments for native/start.cpp."""

    def make(scratch: Path, _: Path) -> None:
        clang(scratch, f"-DPROGRAM={program:d}", "-c", NATIVE / "start.cpp")

    wraps = [f"--{how}={name}" for name in ("dlopen", "fopen") for how in ("wrap", "undefined")]
    return [*wraps, _built(("start", program), ["start.o"], make) / "start.o"]


def standard_library(runtime: Path) -> Path:
    """zig's libc++, from few files: that takes seconds, and zig's own build most of a minute."""

    def make(scratch: Path, _: Path) -> None:
        source = zig_folder() / "lib" / "libcxx"
        options = ["-std=c++23", f"-I{source}/src", f"-I{source}/libc", *_LIBCXX_DEFINES]
        for index, names in enumerate(_LIBCXX):
            lines = [f"#include <{name}.cpp>\n#undef str\n" for name in names.split()]
            (scratch / f"{index}.cpp").write_text("".join(lines))
            clang(scratch, *options, "-c", f"{index}.cpp")
        clang(scratch, *options, "-D__GLIBCXX__", "-c", source / "src/exception.cpp")
        zig(scratch, "ld.lld", *SHARED, *scratch.glob("*.o"), *start_up(), runtime, "-oc++.so")

    return _built(("libc++", runtime), ["c++.so"], make) / "c++.so"


def runtime_library(names: Sequence[str]) -> Path:
    """native/runtime.cpp, and for each name a function that jumps through `emulator_table`."""
    jumps = [
        f".globl {name}\n.type {name}, @function\n{name}: jmp *.Ltable+{8 * index}(%rip)"
        for index, name in enumerate(names)
    ]
    table = (
        f".bss\n.p2align 3\n.globl emulator_table\nemulator_table:\n.Ltable: .zero {8 * len(names)}"
    )
    facts = [
        f'-D{name.upper()}="{value}"' if isinstance(value, str) else f"-D{name.upper()}={value}"
        for name, value in vars(PROPERTIES).items()
    ]

    def make(scratch: Path, _: Path) -> None:
        (scratch / "jumps.s").write_text("\n".join([*jumps, table, ""]))
        # With a version of their own, these names never bind to a real runtime in the process.
        (scratch / "version").write_text("EMULATOR { global: *; };")
        clang(scratch, *facts, "-c", NATIVE / "runtime.cpp", "jumps.s")
        zig(
            scratch, "ld.lld", *SHARED, *scratch.glob("*.o"), "--version-script=version", "-ohip.so"
        )

    return _built(("runtime", names, facts), ["hip.so"], make) / "hip.so"


def _built(recipe: object, products: Sequence[str], make: Callable[[Path, Path], None]) -> Path:
    try:
        return cached(recipe, products, make)
    except ToolError as error:
        raise not_emulated(
            f"this machine cannot build {products[0]} for the emulator:\n{error}"
        ) from None
