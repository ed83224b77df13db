"""Records in a model the values that were chosen for its `auto` settings, and formats them for the log."""

from dataclasses import replace

from mpigbdt.boosting.state import Choices
from mpigbdt.model.model import Model
from mpigbdt.model.summary import format_value

# These settings have these values unless a trial shows that another is better.
DISABLED_UNTIL_TRIAL: Choices = {"random_thresholds": False, "derive": "none"}


def apply_choices(model: Model, choices: Choices) -> Model:
    """Return `model` with `choices` written into its `settings` and recorded in its `chosen`."""
    return replace(model, settings=model.settings.model_copy(update=choices), chosen=model.chosen | choices)


def format_choices(choices: Choices) -> str:
    """Format `choices` as `key value, key value`, without the objective and the disabled options."""
    disabled_items = list(DISABLED_UNTIL_TRIAL.items())
    return ", ".join(
        f"{key} {format_value(value)}"
        for key, value in choices.items()
        if key != "objective" and (key, value) not in disabled_items
    )
