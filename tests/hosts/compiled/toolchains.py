"""Builds and runs programs for other processors and runtimes. The tests and `benchmarks/compiled` both use it."""

import os
import subprocess
import tempfile

from tests.hosts.build import run
from tests.support.cli import ROOT
from tests.support.needs import need, need_programs

BOARD = ROOT / "examples/cortex-m"
DOTNET = ROOT / "build/dotnet/lib/dotnet/dotnet"
FOR_CORTEX_M = "arm-none-eabi-gcc -mcpu=cortex-m4 -mthumb -mfloat-abi=hard -mfpu=fpv4-sp-d16 -O2 -ffreestanding"

_QEMU = "qemu-system-arm -M mps2-an386 -display none -monitor none -serial none -icount shift=0 -chardev stdio,id=out"
_PROJECT = """<Project Sdk="Microsoft.NET.Sdk"><PropertyGroup><OutputType>Exe</OutputType>
<TargetFramework>net8.0</TargetFramework><UseAppHost>false</UseAppHost><InvariantGlobalization>true</InvariantGlobalization>
<TreatWarningsAsErrors>true</TreatWarningsAsErrors></PropertyGroup></Project>"""


def on_cortex_m(folder, *sources):
    need_programs("arm-none-eabi-gcc", "qemu-system-arm")
    board = [f"-I{BOARD}", "-T", BOARD / "board.ld", BOARD / "board.c"]
    run(*FOR_CORTEX_M.split(), "-nostdlib", "-I.", *board, *sources, "-lgcc", "-o", "board.elf", cwd=folder)
    return run(
        *_QEMU.split(), "-semihosting-config", "enable=on,chardev=out", "-kernel", folder / "board.elf", input=""
    )


def on_dotnet(folder, libraries):
    """Builds all the C# in `folder`."""
    need(DOTNET.exists(), "Run .ci/host-tools to install .NET.")
    (folder / "main.csproj").write_text(_PROJECT)
    (folder / "nuget.config").write_text("<configuration><packageSources><clear/></packageSources></configuration>")
    quiet = ("DOTNET_CLI_TELEMETRY_OPTOUT", "DOTNET_NOLOGO", "DOTNET_SYSTEM_GLOBALIZATION_INVARIANT")
    env = os.environ | dict.fromkeys((*quiet, "DOTNET_CLI_WORKLOAD_UPDATE_NOTIFY_DISABLE"), "true")
    run(DOTNET, "build", "--disable-build-servers", "-c", "Release", "-o", "out", cwd=folder, env=env)
    return run(DOTNET, folder / "out/main.dll", env=env | {"LD_LIBRARY_PATH": str(libraries)})


def on_mono(folder, libraries):
    need_programs("mcs", "mono")
    run("mcs", "-warnaserror", "-out:main.exe", *folder.glob("*.cs"), cwd=folder)
    return run("mono", folder / "main.exe", env=os.environ | {"LD_LIBRARY_PATH": str(libraries)})


def on_wine(program):
    need_programs("wine")
    env = os.environ | {"WINEPREFIX": f"{tempfile.gettempdir()}/rlserve-wine", "WINEDEBUG": "-all"}
    env["WINEDLLOVERRIDES"] = "mscoree,mshtml,winedbg.exe="
    with (output := program.with_suffix(".txt")).open("w") as file:  # wine's services would hold a pipe open.
        subprocess.run(["wine", program], env=env, stdout=file, stderr=subprocess.DEVNULL, timeout=300, check=True)
    return output.read_text()
