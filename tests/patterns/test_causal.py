import pytest

from graphattn.errors import InputError
from graphattn.patterns import causal


@pytest.mark.parametrize("border", ["slide", "wrap", ["wrap"]])
def test_a_border_that_would_hear_the_future_is_refused(border):
    with pytest.raises(InputError, match="hear the future"):
        causal(4, border=border)
