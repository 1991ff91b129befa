"""How much of a training epoch the device works, and how much it waits for samples.

    python -m benchmarks.feeding [--recipe robust] [--studies 120] [--num_workers N]

It runs `backbone_a2`'s own trainer on phantoms, and times the second epoch, whose workers have started.
"""

import argparse
import tempfile
from pathlib import Path

from ignite.engine import Events
from ignite.handlers import Timer
from monai.bundle import ConfigParser
from monai.engines import SupervisedTrainer

from benchmarks.harness import print_table
from cspca.cli import main as cspca


def timers(trainer: SupervisedTrainer) -> tuple[Timer, Timer]:
    """A step ends by reading its loss, and so has waited for a GPU."""
    epoch = Events.EPOCH_STARTED
    waiting = Timer().attach(trainer, epoch, Events.GET_BATCH_COMPLETED, Events.GET_BATCH_STARTED)
    working = Timer().attach(trainer, epoch, Events.ITERATION_COMPLETED, Events.ITERATION_STARTED)
    trainer.add_event_handler(epoch, working.pause)
    return waiting, working


def row(work: Path, recipe: str, workers: int | None) -> list[object]:
    bundle = work / "bundles/backbone_a2"
    config = ConfigParser(ConfigParser.load_config_file(bundle / "configs/train.json"))
    config.update({"bundle_root": bundle, "dataset_dir": work / "phantoms", "recipe": recipe, "epochs": 2})
    config.update({"output_dir": work / recipe, "cache_dir": work / "cache"})
    config.update({"train::handlers": config["train::handlers"][:3]})  # No tuning, and no checkpoint.
    if workers is not None:
        config["num_workers"] = workers
    config.get_parsed_content("initialize")
    trainer = config.get_parsed_content("train::trainer")
    waiting, working = timers(trainer)
    trainer.run()
    steps = trainer.state.epoch_length
    return [
        recipe,
        config.get_parsed_content("device"),
        config.get_parsed_content("num_workers"),
        *(f"{1000 * timer.value() / steps:.0f}" for timer in (working, waiting)),
        f"{working.value() / (working.value() + waiting.value()):.0%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--recipe", nargs="+", default=("robust", "paper"))
    parser.add_argument("--studies", type=int, default=120)
    parser.add_argument("--num_workers", type=int)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        cspca(["init", work])
        cspca(["phantom", f"{work}/phantoms", "--n", str(options.studies)])
        rows = [row(Path(work), recipe, options.num_workers) for recipe in options.recipe]
    columns = ["Recipe", "Device", "Workers", "Step (ms)", "Wait for samples (ms)", "Share at work"]
    print_table("The second epoch of a backbone", columns, rows)


if __name__ == "__main__":
    main()
