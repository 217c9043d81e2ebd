"""The command line: `kerasreg diagnose FILE`, or `python -m kerasreg diagnose FILE`."""

import argparse
import json
import os
import sys
from collections.abc import Sequence

from kerasreg.diagnosis import plot
from kerasreg.diagnosis.diagnose import diagnose


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0 for any verdict, and 2 where there is none to give."""
    options = _parser().parse_args(arguments)
    log = sys.stdin.buffer if options.file == "-" else options.file
    try:
        diagnosis = diagnose(
            log, target_loss=options.target_loss, validation_freq=options.validation_freq
        )
        if options.plot is not None:
            if _is_same_file(options.plot, options.file):
                raise ValueError("The picture would overwrite the log. Give --plot another name.")
            # Told no format, Matplotlib would add `.png` to a name without an extension.
            extension = os.path.splitext(options.plot)[1][1:]
            plot.save(diagnosis.plot, options.plot, dpi=150, format=extension or "png")
    except (OSError, ValueError, ImportError) as error:
        print(f"kerasreg: {error}", file=sys.stderr)
        return 2
    print(json.dumps(diagnosis.to_dict(), indent=2) if options.json else diagnosis)
    return 0


def _is_same_file(picture: str, log: str) -> bool:
    return log != "-" and os.path.exists(picture) and os.path.samefile(picture, log)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="kerasreg", description="For models that overfit.")
    summary = "Say what a training log shows, and what to try next."
    commands = parser.add_subparsers(dest="command", required=True)
    command = commands.add_parser("diagnose", help=summary, description=summary)
    command.add_argument(
        "file",
        metavar="FILE",
        help="CSV, JSON, console text, a notebook, a TensorBoard folder, or - for standard input",
    )
    command.add_argument("--plot", metavar="OUT", help="save a picture, as .png, .svg or .pdf")
    command.add_argument("--json", action="store_true", help="print JSON in place of the report")
    command.add_argument(
        "--target-loss", type=float, metavar="LOSS", help="a loss that the model should reach"
    )
    command.add_argument(
        "--validation-freq",
        type=_frequency,
        metavar="N[,N...]",
        help="as given to fit, for a saved history whose lists differ in length",
    )
    return parser


def _frequency(text: str) -> int | list[int]:
    try:
        return [int(part) for part in text.split(",")] if "," in text else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected 5 or 1,2,10, not {text!r}") from None


if __name__ == "__main__":
    sys.exit(main())
