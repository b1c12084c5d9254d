"""Starts the device, and says what it is."""

import json
import platform

import jax
import torch

import lazyxla
from lazyxla._engine.engine import engine

target = engine.start()
versions = ", ".join(f"{module.__name__} {module.__version__}" for module in (lazyxla, torch, jax))
size = " There is no accelerator, so the models are small." if target.name == "cpu" else ""
machine = f"Platform {target.name.upper()}, on {target.device.device_kind}"
name = f"{machine}. Python {platform.python_version()}, {versions}.{size}"
print(json.dumps({"name": name, "platform": target.name.upper()}))
