"""`installers/build-kit`"""

import errno
import re
import shlex
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from platformdirs import user_cache_path
from rich.filesize import decimal

from gemkiln import GemkilnError
from gemkiln.cli.console import progress_bar, say
from gemkiln.paths import user_path
from gemkiln_kit import archive, dependencies, models
from gemkiln_kit.contents import contents
from gemkiln_kit.own_wheel import build_wheel, least_glibc, library_in
from gemkiln_kit.platforms import PLATFORMS, PlatformName

SOURCE = Path(__file__).resolve().parents[2]
# FAT32 holds no file of 4 GiB.
FAT32_PART_MB = 4000

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def build_kit(
    platform: Annotated[PlatformName, typer.Option(help="The machine that it is for.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .tar to write.")],
    model: Annotated[
        list[str] | None,
        typer.Option(help="A bundle, a stored model, or what `gemkiln pull` takes; repeatable."),
    ] = None,
    with_reference: Annotated[
        bool, typer.Option("--with-reference", help="Add torch, for `gemkiln verify`.")
    ] = False,
    python: Annotated[str, typer.Option(help="That machine's version of Python.")] = "3.12",
    split: Annotated[bool, typer.Option("--split", help="Write parts that fit on FAT32.")] = False,
    part_mb: Annotated[int | None, typer.Option(min=1, help="Write parts of this size.")] = None,
) -> None:
    """Build a kit that installs gemkiln on a machine without a network."""
    if not re.fullmatch(r"3\.(1[1-9]|[2-9]\d)", python):
        raise GemkilnError(f"gemkiln does not run on Python {python}. Give one such as 3.12.")
    machine, output = replace(PLATFORMS[platform], python=python), user_path(output).absolute()
    archive.require_vacant(output)
    extras = ["cuda"] * (machine.target == "cuda") + ["reference"] * with_reference
    part_mb = part_mb or (FAT32_PART_MB if split else None)
    with tempfile.TemporaryDirectory() as scratch:
        # Minutes of compiling come before hours of pulling, so that a missing tool shows early.
        say(f"Building gemkiln for {machine.architecture}")
        own = build_wheel(SOURCE, machine, Path(scratch))
        bundles = models.gather(model or [], machine)
        say(f"Resolving the dependencies for Python {python}")
        pins = dependencies.resolve(SOURCE, machine, extras)
        with progress_bar("Downloading") as update:
            wheels = dependencies.fetch(pins, user_cache_path("gemkiln-kit"), update)
        files = contents(machine, [own, *wheels], bundles, least_glibc(library_in(own)))
        with progress_bar("Writing", in_bytes=True) as update:
            written = archive.write_kit(files, output, part_mb and part_mb * 10**6, update)
    size = decimal(sum(path.stat().st_size for path in written))
    say(f"Wrote {output} ({size}{f', in {len(written)} parts' if part_mb else ''}) and install.sh.")
    say(f"On the other machine, run: bash install.sh {shlex.quote(output.name)}")


if __name__ == "__main__":
    try:
        app(prog_name="build-kit")
    except (GemkilnError, OSError) as error:
        advice = ""
        if isinstance(error, OSError):
            is_fat = error.errno == errno.EFBIG
            advice = ". Add --split." if is_fat else ". Check the disk and the permissions."
        say(f"Error: {error}{advice}", "red")
        sys.exit(1)
