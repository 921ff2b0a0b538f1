"""The snap-model command. Each action imports what it needs, as most work without `train`."""

import argparse
import sys
from importlib.util import find_spec
from pathlib import Path

from msgspec.structs import replace

from snap_agent.app.cli.error_handling import VersionAction, add_verbose_option, run_command
from snap_agent.errors import ConfigError
from snap_agent.formatting.text import escape_control_characters
from snap_agent.model.catalog import (
    DEFAULT_MODEL,
    RECIPE_FILE,
    find_model_directory,
    list_shipped_models,
)
from snap_agent.storage import check_overwrite
from snap_exporter.data.datasets import read_datasets
from snap_exporter.recipe import Recipe, load_recipe


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="snap-model", description="Fits, exports and measures snap-agent's models."
    )
    parser.add_argument("--version", action=VersionAction, nargs=0, help="show the version")
    actions = parser.add_subparsers(required=True)
    fit = actions.add_parser("fit", help="fit a head on labelled clips")
    adapt = actions.add_parser("adapt", help="tune a fitted model to your own recordings")
    export = actions.add_parser("export", help="write a fitted model's graph")
    evaluate = actions.add_parser("eval", help="measure a model on labelled clips")
    audit = actions.add_parser("audit", help="show which features a model's decision depends on")
    trace = actions.add_parser("trace", help="group clips by generator")
    prompts = actions.add_parser(
        "prompts", help="extract audio that recurs across calls, for --ignore"
    )
    fit.add_argument("model", metavar="RECIPE", help="a shipped name, a YAML file or its directory")
    evaluate.add_argument("model", metavar="NAME|FILE.onnx")
    for action in adapt, export, audit:
        action.add_argument("model", metavar="NAME|DIRECTORY")
    for action in fit, adapt, evaluate, audit:
        action.add_argument(
            "--data",
            type=Path,
            action="extend",
            nargs="+",
            required=action is not adapt,
            metavar="MANIFEST|DIRECTORY",
            help="a manifest, real/ and fake/ directories, ASVspoof or In-the-Wild; repeatable",
        )
        action.add_argument(
            "--out", type=Path, required=action is not evaluate, metavar="DIRECTORY"
        )
    for action in fit, adapt, evaluate, trace:
        action.add_argument("--provider", choices=["auto", "cuda", "cpu"], default="auto")
    for action in fit, evaluate:
        action.add_argument(
            "--backbone",
            action="append",
            metavar="HUB_ID|DIRECTORY",
            help="overrides the recipe's; once per encoder",
        )
    for action in fit, evaluate:
        action.add_argument(
            "--acoustics",
            type=Path,
            metavar="DIRECTORY",
            help="recordings and impulse responses, in noise/, music/, room/ and device/",
        )
    fit.add_argument(
        "--choose-layers",
        action="store_true",
        help="remove the taps that do not improve the held-out result",
    )
    export.add_argument("--out", type=Path, required=True, metavar="FILE.onnx")
    export.add_argument(
        "--standalone",
        action="store_true",
        help="write a graph from `waveform` to `p_synthetic`, for programs other than snap-agent",
    )
    evaluate.add_argument(
        "--channel", action="append", metavar="NAME", help="such as g711, or all; may be repeated"
    )
    evaluate.add_argument(
        "--paper",
        type=Path,
        metavar="TRAIN",
        help="repeat the SNAP paper: fit the recipe on TRAIN, and score whole utterances",
    )
    audit.add_argument(
        "--clips",
        type=int,
        default=1500,
        metavar="N",
        help="audit at most this many (default 1500)",
    )
    trace.add_argument("clips", nargs="+", metavar="CLIP", help="a file, or a directory of files")
    trace.add_argument("--model", default=DEFAULT_MODEL, metavar="NAME|FILE.onnx")
    trace.add_argument("--json", action="store_true", help="write JSON Lines even to a terminal")
    prompts.add_argument("calls", nargs="+", metavar="DIRECTORY")
    prompts.add_argument("--out", type=Path, required=True, metavar="DIRECTORY")
    prompts.add_argument(
        "--least-calls",
        type=int,
        metavar="N",
        help="minimum calls with the prompt (default: 3, or 1 %%)",
    )
    for action in adapt, trace:
        action.add_argument(
            "--ignore",
            type=Path,
            action="extend",
            nargs="+",
            default=[],
            metavar="FILE|DIRECTORY",
            help="recorded prompts to exclude",
        )
    adapt.add_argument(
        "--channel", type=int, action="extend", nargs="+", default=[], metavar="N", help="from 0"
    )
    adapt.add_argument(
        "--trust-labels",
        action="store_true",
        help="learn from genuine recordings even if they sound clearly synthetic",
    )
    adapt.add_argument(
        "--history", type=Path, metavar="FILE.db", help="learn from its labelled calls"
    )
    adapt.add_argument("--json", action="store_true", help="write the comparison as JSON")
    works = _run_fit, _run_adapt, _run_export, _run_evaluate, _run_audit, _run_trace, _run_prompts
    for action, work in zip(actions.choices.values(), works, strict=True):
        add_verbose_option(action)
        action.set_defaults(work=work)
    return parser


def main(argv: list[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)

    def work() -> int:
        try:
            return arguments.work(arguments) or 0
        except ModuleNotFoundError as error:
            raise ConfigError(
                f"this needs {str(error.name).partition('.')[0]}, from the train extra. In the "
                "checkout, run: pip install '.[train]'"
            ) from error

    return run_command("snap-model", work, arguments.verbose)


def _run_fit(arguments: argparse.Namespace) -> None:
    from snap_exporter.artifacts.overwrite import check_model_output
    from snap_exporter.data.augmentation.recorded import AcousticLibrary
    from snap_exporter.fitting.fit import fit_model

    if not find_spec("torch"):  # now, as it is loaded only after an hour's work
        raise ModuleNotFoundError(name="torch")
    recipe, clips = _resolve_recipe(arguments), read_datasets(arguments.data, "train")
    library = arguments.acoustics and AcousticLibrary.from_directory(arguments.acoustics)
    check_model_output(arguments.out, None if arguments.choose_layers else recipe)
    arguments.out.mkdir(parents=True, exist_ok=True)  # now, rather than after an hour's work
    fit_model(recipe, clips, arguments.out, arguments.provider, arguments.choose_layers, library)


def _run_adapt(arguments: argparse.Namespace) -> None:
    from snap_agent.app.api.prompts import load_prompts
    from snap_agent.pipeline.segmentation.segmenter import SegmenterFactory, Selection
    from snap_exporter.adaptation.command import adapt_model
    from snap_exporter.adaptation.history import read_labelled_clips
    from snap_exporter.artifacts.model_directory import FittedModel

    directory = find_model_directory(arguments.model)
    if directory.resolve() == arguments.out.resolve():
        raise ConfigError(f"{arguments.out}: is the model being adapted. Pass another --out.")
    if not (arguments.data or arguments.history):
        raise ConfigError("there is no training data. Pass --data or --history.")
    if arguments.history and arguments.channel:
        raise ConfigError("--channel cannot be used with --history, whose labels name the party.")
    fitted, clips = FittedModel.load(directory), read_datasets(arguments.data or [], "train")
    history_clips = read_labelled_clips(arguments.history) if arguments.history else []
    factory = SegmenterFactory(
        fitted.recipe.block_samples,
        selection=Selection.from_options(arguments.channel, 0, None),
        prompts=load_prompts(arguments.ignore) if arguments.ignore else None,
    )
    # A call in the history was labelled after it alerted, so its alert is no sign of a wrong label.
    reviewed_paths = {clip.path for clip in history_clips}
    adapt_model(
        fitted,
        clips + history_clips,
        arguments.out,
        arguments.provider,
        factory,
        arguments.trust_labels,
        reviewed_paths,
        arguments.json,
    )


def _run_export(arguments: argparse.Namespace) -> None:
    from snap_exporter.artifacts.export import export_model
    from snap_exporter.graph.builder import PRODUCER
    from snap_exporter.standalone.command import export_standalone

    check_overwrite(arguments.out, PRODUCER.encode(), "a graph")
    write_graph = export_standalone if arguments.standalone else export_model
    write_graph(find_model_directory(arguments.model), arguments.out)


def _run_evaluate(arguments: argparse.Namespace) -> None:
    from snap_exporter.evaluation.command import evaluate_model, evaluate_paper_protocol

    if arguments.channel if arguments.paper else arguments.backbone:
        raise ConfigError("--backbone requires --paper, and --channel cannot be used with --paper.")
    datasets, provider, output_directory = arguments.data, arguments.provider, arguments.out
    if arguments.paper:
        recipe = _resolve_recipe(arguments)
        evaluate_paper_protocol(recipe, arguments.paper, datasets, provider, output_directory)
    else:
        conditions = arguments.channel or ["clean"]
        evaluate_model(
            arguments.model, datasets, conditions, provider, output_directory, arguments.acoustics
        )


def _run_audit(arguments: argparse.Namespace) -> None:
    from snap_exporter.artifacts.model_directory import FittedModel
    from snap_exporter.audit.report import run_audit

    if arguments.clips < 1:
        raise ConfigError(f"--clips is {arguments.clips}; expected a positive integer.")
    fitted = FittedModel.load(find_model_directory(arguments.model))
    clips = read_datasets(arguments.data, "eval")
    print(
        *map(escape_control_characters, run_audit(fitted, clips, arguments.out, arguments.clips)),
        sep="\n",
    )


def _run_trace(arguments: argparse.Namespace) -> int:
    from snap_agent.app.api.detector import Detector
    from snap_exporter.trace.command import trace_clips

    detector = Detector(
        arguments.model, provider=arguments.provider, threads=1, ignore=arguments.ignore
    )
    return trace_clips(detector, arguments.clips, arguments.json)


def _run_prompts(arguments: argparse.Namespace) -> int:
    from snap_exporter.prompts.command import write_prompts

    return write_prompts(arguments.calls, arguments.out, arguments.least_calls)


def _resolve_recipe(arguments: argparse.Namespace) -> Recipe:
    location = list_shipped_models().get(arguments.model, Path(arguments.model))
    if not location.exists():
        raise ConfigError(
            f"{location}: no such recipe. Expected a file, or {', '.join(list_shipped_models())}."
        )
    recipe = load_recipe(location / RECIPE_FILE if location.is_dir() else location)
    backbones = arguments.backbone or [encoder.backbone for encoder in recipe.encoders]
    if len(backbones) != len(recipe.encoders):
        raise ConfigError(f"pass --backbone once for each of {len(recipe.encoders)} encoder(s).")
    encoders = (
        # An absolute path, so that export is independent of the working directory.
        replace(encoder, backbone=str(Path(name).resolve()), revision=None, sha256=None)
        if Path(name).is_dir()
        else encoder
        if name == encoder.backbone
        else replace(encoder, backbone=name, revision=None, sha256=None)
        for encoder, name in zip(recipe.encoders, backbones, strict=True)
    )
    return replace(recipe, encoders=tuple(encoders))


if __name__ == "__main__":
    sys.exit(main())
