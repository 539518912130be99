"""Strategies that the tests of reports and charts share."""

from strategies.basic import Popular


class FailingInSmallCatalog(Popular):
    def score(self, history, consumers, rng):
        if history.n_items < 40 and history.step > 1:
            raise ValueError("too few items")
        return super().score(history, consumers, rng)
