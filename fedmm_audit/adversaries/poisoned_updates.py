"""Model poisoning. It is applied after the defense, so client-side clipping does not bound it."""

from dataclasses import dataclass

from torch import Tensor

from fedmm_audit.config.robustness import PoisoningSettings


@dataclass(frozen=True)
class Poisoners:
    settings: PoisoningSettings
    malicious: frozenset[int]

    def __call__(self, updates: Tensor, clients: tuple[int, ...]) -> None:
        """Modify the malicious clients' rows of `updates` in place."""
        rows = [index for index, client in enumerate(clients) if client in self.malicious]
        name, factor = self.settings.name, self.settings.factor
        if name != "hidden":
            updates[rows] *= -factor if name == "sign_flip" else factor
        elif len(rows) > 1:
            # A Little Is Enough (Baruch et al., 2019), on the colluders' own honest updates.
            honest_updates = updates[rows]
            mean = honest_updates.mean(0)
            updates[rows] = (
                mean - factor * (honest_updates - mean).square_().sum(0).div_(len(rows) - 1).sqrt_()
            )
