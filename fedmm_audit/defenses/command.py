"""A defense in any language: a command that reads and writes safetensors."""

import os
import subprocess
from pathlib import Path
from tempfile import gettempdir

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from fedmm_audit.config.defense_interface import Defense
from fedmm_audit.config.defenses import CommandSettings
from fedmm_audit.errors import RunError
from fedmm_audit.protocols import Context
from fedmm_audit.staging import open_staging_directory

_STATE = "state."


class Command(CommandSettings, Defense):
    def client_update(self, update: Tensor, context: Context) -> Tensor:
        tensors = context.layout.split(update.detach())
        tensors |= {_STATE + name: value for name, value in context.state.items()}
        with open_staging_directory(Path(gettempdir())) as directory:
            input_path, output_path = (
                Path(directory, f"{name}.safetensors") for name in ("input", "output")
            )
            save_file({name: value.clone() for name, value in tensors.items()}, input_path)
            self._run_command([*self.run, str(input_path), str(output_path)], context)
            try:
                result = {name: value.clone() for name, value in load_file(output_path).items()}
            except (OSError, SafetensorError) as error:
                raise RunError(f"{self.run[0]} wrote no safetensors file: {error}") from None
        for name, shape in context.layout.shapes.items():
            if name not in result or result[name].shape != shape:
                raise RunError(f"{self.run[0]} must write the tensor {name} with shape {shape}.")
        context.state.clear()
        context.state.update(
            {k.removeprefix(_STATE): v for k, v in result.items() if k.startswith(_STATE)}
        )
        return torch.cat([result[name].flatten().float() for name in context.layout.shapes])

    def _run_command(self, arguments: list[str], context: Context) -> None:
        variables = {
            "ROUND": context.round,
            "CLIENT": context.client,
            "SEED": context.randomness.integers(2**63),
        }
        environment = os.environ | {
            f"FEDMM_{name}": str(value) for name, value in variables.items()
        }
        try:
            subprocess.run(
                arguments,
                env=environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=self.timeout,
                check=True,
            )
        except subprocess.CalledProcessError as error:
            raise RunError(
                f"{self.run[0]} exited with {error.returncode}: {error.stderr[-2000:]}"
            ) from None
        except (OSError, subprocess.TimeoutExpired) as error:
            raise RunError(f"The defense's command failed: {error}") from None
