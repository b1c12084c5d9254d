"""The logging helpers of PyTorch/XLA's examples."""

import datetime
import functools
import multiprocessing
from collections.abc import Callable, Mapping
from typing import Any

from lazyxla import distributed, metrics


def mp_test(func: Callable[..., object]) -> Callable[..., None]:
    """Runs the function in a forked process, and fails if it does."""

    @functools.wraps(func)
    def in_child(*args: object, **kwargs: object) -> None:
        process = multiprocessing.get_context("fork").Process(target=func, args=args, kwargs=kwargs)
        process.start()
        process.join()
        if process.exitcode:
            raise AssertionError(f"{func.__name__} ended with exit code {process.exitcode}")

    return in_child


def now(format: str = "%H:%M:%S") -> str:
    """The local time, in a format of `strftime`."""
    return datetime.datetime.now().strftime(format)


def get_summary_writer(logdir: str | None) -> Any:
    """TensorBoard's writer, or None without a folder."""
    if not logdir:
        return None
    from torch.utils.tensorboard import SummaryWriter

    return SummaryWriter(log_dir=logdir)


def write_to_summary(
    summary_writer: Any,
    global_step: int | None = None,
    dict_to_write: Mapping[str, object] | None = None,
    write_xla_metrics: bool = False,
) -> None:
    """Adds these scalars, and with `write_xla_metrics` the counters, to a writer that may be None."""
    values = {**(dict_to_write or {}), **(metrics.counters() if write_xla_metrics else {})}
    for name, value in values.items() if summary_writer is not None else ():
        summary_writer.add_scalar(name, value, global_step)


def close_summary_writer(summary_writer: Any) -> None:
    """Flushes and closes a writer that may be None."""
    if summary_writer is not None:
        summary_writer.flush()
        summary_writer.close()


def _print(what: str, device: object, **values: object) -> None:
    shown = " ".join(f"{name}={value}" for name, value in values.items() if value is not None)
    print(f"| {what} Device={str(device).partition(':')[0]}:0/{distributed.rank()} {shown} Time={now()}", flush=True)


def print_training_update(
    device: object,
    step: int,
    loss: float,
    rate: float,
    global_rate: float,
    epoch: int | None = None,
    summary_writer: Any = None,
) -> None:
    """Prints a line with the loss and the rates in examples a second, and adds the rates to the writer."""
    figures = {"Loss": f"{float(loss):.5f}", "Rate": f"{rate:.2f}", "GlobalRate": f"{global_rate:.2f}"}
    _print("Training", device, Epoch=epoch, Step=step, **figures)
    write_to_summary(summary_writer, step, {"examples/sec": rate, "average_examples/sec": global_rate})


def print_test_update(
    device: object, accuracy: float | None, epoch: int | None = None, step: int | None = None
) -> None:
    """Prints a line with the accuracy."""
    _print("Test", device, Step=step, Epoch=epoch, Accuracy=None if accuracy is None else f"{float(accuracy):.2f}")
