"""transformers as the oracle of a mixture of experts, where rounding may flip a near tie."""

import numpy as np
import quantizers


def _logits_of(router, first_output):
    """Gemma 4's router, which is in no MLP, gives probabilities."""
    return first_output if ".mlp." in router or ".mixer." in router else first_output.float().log()


def _route_with(router, nudges, x, *more):
    import torch

    if not hasattr(router, "proj"):
        return router(x + nudges @ torch.linalg.pinv(router.weight).T, *more)
    with router.proj.register_forward_hook(lambda _module, _inputs, logits: logits + nudges):
        return router(x.expand(len(nudges), -1))


class RoutedOracle:
    """One sequence in float32. Its `error` is that of bfloat16 when that is made to take the same experts."""

    def __init__(self, folder, tokens, round_inputs=True):
        import torch

        self._tokens = torch.tensor([tokens])
        self._exact, self._rounded = (
            quantizers.load(folder, dtype, round_inputs).requires_grad_(False)
            for dtype in (torch.float32, torch.bfloat16)
        )
        self._flips = {}  # by router and position: its weights and experts
        expected = self.logits()
        routed = dict(self._seen)
        self._doubt = {}  # how far each router's logits may stray

        def follow(name, _inputs, outputs):
            logits, weights, experts = routed[name][1]
            self._doubt[name] = 2 * float(
                (_logits_of(name, outputs[0]) - _logits_of(name, logits)).abs().max()
            )
            agrees = (outputs[2].sort().values == experts.sort().values).all(-1, keepdim=True)
            forced = weights.to(outputs[1].dtype), experts
            return outputs[0], *(torch.where(agrees, *both) for both in zip(outputs[1:], forced, strict=True))

        self.error = float(np.abs(self._run(self._rounded, follow) - expected).max())

    def _run(self, model, change):
        hooks = [
            module.register_forward_hook(lambda _, *call, name=name: change(name, *call))
            for name, module in model.named_modules()
            if name.endswith(("mlp.gate", "mixer.gate", ".router"))
        ]
        logits = model(self._tokens).logits[0].float().numpy()
        for hook in hooks:
            hook.remove()
        return logits

    def logits(self, more_flips=None):
        self._seen = {}

        def flip(name, inputs, outputs):
            for (router, position), (weights, experts) in (self._flips | (more_flips or {})).items():
                if router == name:
                    outputs[1][position], outputs[2][position] = weights, experts
            self._seen[name] = (inputs[0].flatten(0, -2), *inputs[1:]), outputs

        return self._run(self._exact, flip)

    def rounded_logits(self):
        return self._run(self._rounded, lambda *_: None)

    def logits_with_worst_expert(self, position):
        name, (_, (logits, weights, experts)) = next(iter(self._seen.items()))
        wrong = experts[position].clone()
        wrong[weights[position].argmax()] = logits[position].argmin()
        return self.logits({(name, position): (weights[position], wrong)})

    def _near_ties(self, position):
        """Each other choice that a router makes if its logits stray no further than they may."""
        import torch

        for name, ((inputs, *more), (logits, _, experts)) in dict(self._seen).items():
            router = self._exact.get_submodule(name)
            count = logits.shape[-1]
            signs = torch.randn(256, count, generator=torch.Generator().manual_seed(0)).sign()
            signs = torch.cat([2 * torch.eye(count) - 1, 1 - 2 * torch.eye(count), signs])
            nudges = torch.cat([signs * self._doubt[name] / 2**halvings for halvings in range(6, -1, -1)])
            known = {frozenset(experts[position].tolist())}
            _, *choices = _route_with(router, nudges, inputs[position], *more)
            for weights, chosen in zip(*choices, strict=True):
                if (key := frozenset(chosen.tolist())) not in known:
                    known.add(key)
                    yield {(name, position): (weights, chosen)}

    def _nearest(self, found, position, flips, depth):
        """The distance and the flips that come nearest, with up to `depth` more of them."""
        trials = [(float(np.linalg.norm(self.logits(flips)[position] - found[position])), flips)]
        for flip in list(self._near_ties(position)) if depth else ():
            trials.append(self._nearest(found, position, flips | flip, depth - 1))
        return min(trials, key=lambda trial: trial[0])

    def explain(self, found):
        """Flips near ties where the logits are off by more than `error`, as long as that brings them
        closer. Gives the largest difference that is left, and the count of flips."""
        logits = self.logits()
        for position in range(len(found)):
            # One flip may lead to another, and bring nothing by itself.
            for depth, bound in ((1, self.error), (2, 2 * self.error)):
                while np.abs(logits[position] - found[position]).max() > bound:
                    if not (flips := self._nearest(found, position, {}, depth)[1]):
                        break
                    self._flips |= flips
                    logits = self.logits()
        return float(np.abs(logits - found).max()), len(self._flips)
