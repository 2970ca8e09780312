"""Applies rules to a model that has no weights yet."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from ktserve.errors import KtserveError, StartupError, one_line
from ktserve.logs import log
from ktserve.operators import GroupedQueryAttention, Operator, Trunk
from ktserve.operators.base import FallsThrough, KernelOperator
from ktserve.rules.reader import DEVICE_KWARGS, Rule
from ktserve.weights.checkpoint import Checkpoint


@dataclass(frozen=True, eq=False)
class Placement:
    """What became of one module. `device` holds its weights."""

    path: str
    original: nn.Module
    module: nn.Module
    device: str
    rule: Rule | None

    @property
    def step_device(self) -> str:
        return self.module.step_device if isinstance(self.module, KernelOperator) else self.device

    @property
    def is_called(self) -> bool:
        return not _is_structure(self.path)


def _is_structure(path: str) -> bool:
    """Whether the module has no weights, and an operator above it does its job."""
    in_layers = path.startswith("model.layers") and path.count(".") <= 2
    return in_layers or path in ("", "model.rotary_emb") or path.endswith(".act_fn")


def _required_class(path: str) -> type[KernelOperator] | None:
    """transformers' own trunk and attention cannot run packed sequences over a paged cache."""
    if path == "model":
        return Trunk
    return GroupedQueryAttention if path.endswith(".self_attn") else None


def rewrite(
    model: nn.Module, rules: list[Rule], checkpoint: Checkpoint, config: Any, gpu_count: int
) -> list[Placement]:
    """Replaces modules in place. Returns every module's placement, children before parents."""
    rewriter = _Rewriter(rules, checkpoint, config, gpu_count)
    rewriter.visit("", model, None)
    for rule in rules:
        if rule not in rewriter.used:
            log.debug("%s: this rule matched no module", rule.where)
    if rewriter.supplied:
        log.info(
            "No rule replaces %s, which cannot serve as it is: using the built-in operator for it "
            "and %d more",
            rewriter.supplied[0],
            len(rewriter.supplied) - 1,
        )
    return rewriter.placements


class _Rewriter:
    def __init__(
        self, rules: list[Rule], checkpoint: Checkpoint, config: Any, gpu_count: int
    ) -> None:
        self._rules = rules
        self._checkpoint = checkpoint
        self._config = config
        self._gpu_count = gpu_count
        self.placements: list[Placement] = []
        self.used: set[Rule] = set()
        self.supplied: list[str] = []

    def visit(self, path: str, original: nn.Module, sealed_on: str | None) -> nn.Module:
        """`sealed_on` is the device of an ancestor whose rule stopped the matching."""
        matching = (rule for rule in self._rules if rule.matches(path, original))
        rule = None if sealed_on else next(matching, None)
        kwargs = dict(rule.kwargs) if rule else {}
        if rule:
            self.used.add(rule)
            if not rule.has_replacement:
                raise StartupError(f"{rule.where}: the rule matches {path!r} but has no `replace`")
        kind = self._class_for(path, rule)
        home = "cpu" if kind and path.endswith(".experts") else "cuda"
        kwargs.setdefault("generate_device", sealed_on or home)
        kwargs.setdefault("out_device", "cuda")
        for key in DEVICE_KWARGS:
            kwargs[key] = self._device(kwargs[key], rule)
        device = kwargs["generate_device"]

        # Children are replaced first, so that a constructor sees the modules that will run.
        seal = device if rule and not rule.recursive else sealed_on
        for name, child in list(original.named_children()):
            setattr(original, name, self.visit(f"{path}.{name}".lstrip("."), child, seal))
        module = self._build(kind, path, original, kwargs, rule) if kind else original
        self.placements.append(Placement(path, original, module, device, rule))
        return module

    def _class_for(self, path: str, rule: Rule | None) -> type[nn.Module] | None:
        required = _required_class(path)
        if not (rule and rule.replace_class):
            if required:
                self.supplied.append(path)
            return required
        if _is_structure(path):
            raise StartupError(
                f"{rule.where}: {path or 'the whole model'} is never called, so it cannot be "
                "replaced; match its children instead"
            )
        if required and not issubclass(rule.replace_class, required):
            raise StartupError(
                f"{rule.where}: a replacement for {path} must derive from "
                f"ktserve.operators.{required.__name__}"
            )
        return rule.replace_class

    def _device(self, name: str, rule: Rule | None) -> str:
        if name == "cpu" or not self._gpu_count:
            return "cpu"
        index = int(name.partition(":")[2] or 0)
        if index >= self._gpu_count:
            assert rule
            raise StartupError(
                f"{rule.where}: there is no {name}; the last GPU is cuda:{self._gpu_count - 1}"
            )
        return f"cuda:{index}"

    def _build(
        self,
        kind: type[nn.Module],
        path: str,
        original: nn.Module,
        kwargs: dict[str, Any],
        rule: Rule | None,
    ) -> nn.Module:
        where = f"{rule.where}: " if rule else ""
        try:
            module = kind(
                key=path,
                gguf_loader=self._checkpoint,
                config=self._config,
                orig_module=original,
                **kwargs,
            )
        except KtserveError as error:
            raise StartupError(f"{where}{error}") from error
        # The class may be the user's, and raise anything.
        except Exception as error:
            raise StartupError(
                f"{where}{kind.__name__}(key, gguf_loader, config, orig_module, **kwargs) failed "
                f"for {path}: {one_line(error)}"
            ) from error
        if not isinstance(module, Operator):
            bases = (FallsThrough, kind) if not issubclass(kind, FallsThrough) else (kind,)
            module.__class__ = type(kind.__name__, bases, {"__module__": kind.__module__})
            assert isinstance(module, FallsThrough)
            module.remember_original(original)
        return module
