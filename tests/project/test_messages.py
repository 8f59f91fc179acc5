"""The helpers that word lists, and that hide other libraries' output."""

import logging
import os
import warnings

import pytest

from qconvert.messages import listed, quietly


def test_a_long_list_says_how_many_distinct_items_it_leaves_out():
    assert listed("abab", most=2) == "a, b"
    assert listed("abcdea", most=2) == "a, b and 3 more"


def test_nothing_gets_out_of_a_quiet_block_and_all_is_restored_after_an_error(capfd, recwarn):
    logger = logging.getLogger(__name__)
    logger.addHandler(logging.StreamHandler())
    with pytest.raises(KeyError), quietly() as printed:
        print("from Python")
        os.write(2, b"from C++")
        logger.error("logged")
        warnings.warn("warned", stacklevel=1)
        raise KeyError
    os.write(2, b"after")
    logger.error(" and logged")
    assert printed.getvalue() == "from Python\n"
    assert capfd.readouterr() == ("", "after and logged\n")
    assert not recwarn.list
