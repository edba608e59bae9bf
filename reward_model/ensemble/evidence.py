"""Setting a prior's variances by the votes' evidence (type-II maximum likelihood, MacKay 1992)."""

import torch
from torch import Tensor

from .prior import Prior
from .regression import slope_and_curvature

NEWTON_STEPS = 3  # from the mode under one prior to that under another


class Evidence:
    """Several fits to subsets of the same votes, each with variances of its own.

    They are solved in the dual, under Laplace's approximation, so the cost is cubic in the votes.
    """

    def __init__(self, rows: Tensor, prior: Prior, target: Tensor, weight: Tensor) -> None:
        """weight: [fits, votes], zero where a fit leaves a vote out."""
        self.target = target
        self.weight = weight
        self.firmness = prior.firmness
        inputs = prior.inputs(rows)
        group = prior.group
        sizes = group.bincount()
        self.shared, self.single = (sizes > 1).nonzero()[:, 0], (sizes == 1).nonzero()[:, 0]
        parts = (inputs[:, group == number] for number in self.shared)
        self.kernels = torch.stack([part @ part.T for part in parts])
        self.columns = inputs[:, sizes[group] == 1]
        self.factors = torch.ones(len(weight), len(sizes))  # on each group's usual variance
        self.margins = torch.zeros_like(weight)

    def margins_under(self, precision: float, lapse: Tensor) -> Tensor:
        """Each fit's margins, [fits, votes], with all its variances divided by `precision`."""
        kernel = self._kernel() / precision
        margins = self.margins
        for _ in range(NEWTON_STEPS):
            margins, *_ = self._newton_step(kernel, margins, lapse)
        return margins

    def _kernel(self) -> Tensor:
        kernel = torch.tensordot(self.factors[:, self.shared], self.kernels, 1)
        return kernel.add_((self.columns * self.factors[:, None, self.single]) @ self.columns.T)

    def _newton_step(self, kernel: Tensor, margins: Tensor, lapse: Tensor) -> tuple[Tensor, ...]:
        """The new margins and dual weights; the curvature's root; the Cholesky factor of the system."""
        slope, curvature = slope_and_curvature(margins, self.target, lapse)
        root = (self.weight * curvature).sqrt()[:, :, None]
        system = (kernel * root).mul_(root.mT)
        system.diagonal(dim1=1, dim2=2).add_(1)
        factor = torch.linalg.cholesky(system)
        pull = (self.weight * (curvature * margins - slope))[:, :, None]
        dual = pull - root * torch.cholesky_solve(root * (kernel @ pull), factor)
        return (kernel @ dual)[:, :, 0], dual[:, :, 0], root, factor

    def refine(self, lapse: Tensor, steps: int) -> None:
        """Each step is one of Newton's for the modes, and one of MacKay's for the variances."""
        shared, single, columns = self.shared, self.single, self.columns
        for _ in range(steps):
            self.margins, dual, root, factor = self._newton_step(self._kernel(), self.margins, lapse)
            inverse = torch.cholesky_inverse(factor).mul_(root).mul_(root.mT)
            fit, trace = torch.empty(2, *self.factors.shape)
            fit[:, shared] = ((dual @ self.kernels) * dual).sum(2).T
            fit[:, single] = (dual @ columns).square()
            trace[:, shared] = inverse.flatten(1) @ self.kernels.flatten(1).T
            trace[:, single] = ((inverse @ columns) * columns).sum(1)
            self.factors = (self.factors**2 * fit + self.firmness) / (self.factors * trace + self.firmness)
