import torch


def assert_follows(chosen, distribution):
    """Pearson's test at five standard deviations, with the rare tokens as one class."""
    counts, expected = torch.bincount(chosen.cpu(), minlength=len(distribution)), distribution * len(chosen)
    assert not counts[expected == 0].any()
    common = expected >= 10
    classes = [*zip(counts[common], expected[common], strict=True), (counts[~common].sum(), expected[~common].sum())]
    statistic = sum((count - mean) ** 2 / mean for count, mean in classes if mean > 0)
    assert statistic < len(classes) + 5 * (2 * len(classes)) ** 0.5
