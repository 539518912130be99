"""Choice models, which decide what a visitor buys given the slate."""

from market.model.choice.basic import FirstChoice, WeightedChoice
from market.model.choice.clicks import ClickChoice
from market.model.choice.logit import LogitChoice

CHOICES: dict[str, type] = {
    "first": FirstChoice,
    "weighted": WeightedChoice,
    "logit": LogitChoice,
    "clicks": ClickChoice,
}
