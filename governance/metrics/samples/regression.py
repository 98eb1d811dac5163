"""The totals of a regression model."""

from functools import cached_property

from governance.metrics.delta_method import Sample, Total
from governance.metrics.results import UndefinedError


class RegressionSample(Sample):
    """The cases of a regression model. `score` is the prediction and `label` is the true value."""

    error = cached_property(lambda self: Total.from_values(self.score - self.label))
    absolute_error = cached_property(lambda self: Total.from_values(abs(self.score - self.label)))
    squared_error = cached_property(lambda self: Total.from_values((self.score - self.label) ** 2))
    # The influences on `error` are the centred errors.
    error_sum_of_squares = cached_property(lambda self: Total.from_values(self.error.influences**2))

    @cached_property
    def label_sum_of_squares(self) -> Total:
        """The sum of the squared deviations of the true values from their mean."""
        if self.label.min() == self.label.max():
            raise UndefinedError("all true values are equal")
        return Total.from_values((self.label - self.label.mean()) ** 2)
