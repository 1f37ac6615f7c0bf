"""The operations of one forward pass, and the data flow between them."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ParameterName:
    """Replaces a parameter tensor among an operation's arguments."""

    name: str


@dataclass(frozen=True, eq=False, repr=False)
class Operation:
    """One call of a torch function, or an input or the output of the module."""

    name: str
    sources: tuple[Operation, ...] = ()
    """The operations that produced its tensor arguments."""
    args: tuple[Any, ...] = ()
    """Tensors are kept only if `parameters` is not empty, and are otherwise None."""
    kwargs: dict[str, Any] = field(default_factory=dict)
    parameters: tuple[str, ...] = ()
    """The names of its trainable parameters. An operation that has any is a layer."""
    label: str = ""
    """Identifies it in messages, as in "LSTM at `encoder.rnn`"."""
    shape: tuple[int, ...] = ()
    """Of its first output."""

    def get_argument(self, index: int, keyword: str, default: Any = None) -> Any:
        return self.args[index] if index < len(self.args) else self.kwargs.get(keyword, default)

    def __repr__(self) -> str:
        return f"Operation({self.name}, {self.label})"


@dataclass(frozen=True)
class ModelGraph:
    inputs: dict[str, Operation]
    operations: tuple[Operation, ...]
    """In order of execution. The last one is named "output"."""

    def list_descendants(self, source: Operation, cross_layers: bool = True) -> list[Operation]:
        """Without `cross_layers`, each path ends at its first layer."""
        reached, descendants = {source}, []
        for operation in self.operations:
            if not reached.isdisjoint(operation.sources):
                descendants.append(operation)
                if cross_layers or not operation.parameters:
                    reached.add(operation)
        return descendants

    def list_next_layers(self, source: Operation) -> list[Operation]:
        """The layers, and the output, that `source` reaches without passing another layer."""
        return [
            operation
            for operation in self.list_descendants(source, cross_layers=False)
            if operation.parameters or operation is self.operations[-1]
        ]

    def list_between(self, source: Operation, target: Operation) -> list[Operation]:
        """The operations on any path from `source` to `target`, both excluded."""
        ancestors, between = set(target.sources), []
        for operation in reversed(self.list_descendants(source)):
            if operation in ancestors:
                ancestors.update(operation.sources)
                between.append(operation)
        return between[::-1]

    def has_shared_parameters(self, layer: Operation) -> bool:
        """Whether other operations add to the gradient of `layer`'s parameters."""
        names = set(layer.parameters)
        return any(
            other is not layer and not names.isdisjoint(other.parameters)
            for other in self.operations
        )
