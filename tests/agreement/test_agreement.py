"""The end-to-end comparison."""

import numpy as np
import pytest

from qconvert.agreement import Tolerance, compare

RAMP = np.linspace(0, 10, 101)


def test_errors_are_shares_of_each_outputs_own_range():
    found = compare([RAMP * 1000, RAMP + 2.1 * (RAMP == 0)], [RAMP * 1000, RAMP])
    assert (found.worst_error, found.mean_error) == pytest.approx((0.21, 0.21 / 101)) and not found.ok


@pytest.mark.parametrize(("offset", "ok"), [(0.39, True), (0.41, False)])
def test_the_mean_error_may_be_four_percent(offset, ok):
    assert compare([RAMP + offset], [RAMP]).ok == ok


def test_a_single_value_is_measured_against_its_size():
    assert compare([np.array(5.5)], [np.array(5.0)]).worst_error == pytest.approx(0.1)


def test_any_of_the_tied_classes_is_a_right_top_1_answer():
    found = compare([np.array([[0.0, 1.0], [0.0, 1.0]])], [np.array([[1.0, 1.0], [1.0, 0.0]])])
    assert (found.top1_agreed, found.top1_total) == (1, 2)


def test_infinity_must_be_where_it_is_expected_and_does_not_widen_the_range():
    masked = np.array([-np.inf, 0.0, 1.0])
    assert compare([masked], [masked]).ok
    assert not compare([-masked[[0, 1, 1]]], [masked]).ok
    assert compare([masked + 0.5], [masked]).worst_error == 0.5


@pytest.mark.parametrize("outputs", [[], [np.empty((0, 3))], [np.full(3, np.nan)]])
def test_outputs_without_a_number_never_agree(outputs):
    assert not compare(outputs, outputs).ok


def logits(seed, batch, classes=10):
    return np.random.default_rng(seed).normal(size=(batch, classes)).astype(np.float32)


def on_grid(values, scale=0.03):
    return np.rint(values / scale).astype(np.float32) * np.float32(scale)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(axis=-1, keepdims=True)


def boxes(batch):
    return np.random.default_rng(7).uniform(0, 640, (batch, 4)).astype(np.float32)


def scattered(x):
    return np.random.default_rng(7).random(x.shape) < np.linspace(0, 1, x.shape[-1])


HEADS = {
    "logits": lambda x: x,
    "a masked logit": lambda x: np.where(np.arange(10) == 0, -1e4, x),
    "a mask for each row": lambda x: np.where(scattered(x), -1e9, x),
    "an added mask": lambda x: x - 1e4 * scattered(x),
    "boxes": lambda x: np.hstack([boxes(len(x)), x]),
    "boxes and probabilities": lambda x: np.hstack([boxes(len(x)), softmax(x)]),
    "boxes with channels first": lambda x: np.hstack([boxes(len(x)), x]).T[None],
    "boxes in a flat list": lambda x: np.append(boxes(len(x)), x),
    "relu": lambda x: np.maximum(x - 0.3, 0),
    "softmax": softmax,
    "log softmax": lambda x: np.log(softmax(3 * x)),
}


@pytest.mark.parametrize("batch", [1, 2, 200])
@pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)
def test_an_unrelated_model_fails_and_rounding_passes(head, batch):
    expected = head(on_grid(logits(0, batch)))
    assert not compare([head(on_grid(logits(1, batch)))], [expected]).ok
    assert compare([head(on_grid(logits(0, batch) + 0.02 * logits(2, batch)))], [expected]).ok


def test_a_channel_is_not_judged_by_one_that_varies_far_more():
    scales = 2.0 ** np.arange(10)
    wrong = np.hstack([logits(1, 200, 1), logits(0, 200)[:, 1:]])
    assert not compare([wrong * scales], [logits(0, 200) * scales]).ok


@pytest.mark.parametrize("rounded", [on_grid, np.asarray])
def test_logits_that_barely_vary_with_the_input_are_judged_together(rounded):
    bias = logits(0, 1) * (np.arange(10) > 0)
    one, two = (rounded(bias + 0.01 * logits(seed, 200)) for seed in (1, 2))
    assert compare([one], [two]).ok


def test_an_output_of_two_steps_may_be_a_step_off():
    one, two = (on_grid(0.02 * logits(0, 20) + 0.005 * logits(seed, 20)) for seed in (1, 2))
    assert (one != two).any() and compare([one], [two]).ok


@pytest.mark.parametrize("factor", [0, 2, -1])
def test_a_lone_value_is_not_taken_for_a_step(factor):
    assert not compare([np.array([0, 0.7]) * factor], [np.array([0, 0.7])]).ok


def test_a_softmax_does_not_magnify_the_error_of_its_logits():
    wide = 3 * logits(0, 8, 1000)
    assert compare([softmax(wide + 0.2 * logits(1, 8, 1000))], [softmax(wide)]).ok


@pytest.mark.parametrize(("margin", "ok"), [(0.1, True), (1.0, False)])
def test_top_1_answers_may_differ_only_at_near_ties(margin, ok):
    expected = logits(0, 50, 100)
    expected[:, :2] = 4 + margin, 4
    found = compare([expected[:, [1, 0, *range(2, 100)]]], [expected])
    assert found.top1_agreed == 0 and found.worst_error < 0.2 and found.ok == ok
    assert ("without a near tie" in found.describe()) != ok


@pytest.mark.parametrize(("changed", "ok"), [(2, True), (10, False)])
def test_labels_are_judged_by_how_many_differ(changed, ok):
    labels = np.arange(100) * 10
    assert compare([np.where(np.arange(100) < changed, 555, labels)], [labels]).ok == ok


def test_labels_that_are_all_off_by_one_fail():
    labels = np.arange(1000)
    found = compare([labels + 1], [labels])
    assert not found.ok and "1000 of the 1000 integers" in found.describe()
    assert compare([labels + 1], [labels], Tolerance(1, 1)).ok


def test_pixels_are_values_and_not_labels():
    pixels = np.arange(250, dtype=np.uint8)
    assert compare([pixels + 1], [pixels]).ok


@pytest.mark.parametrize(
    ("output", "is_constant"), [([0.0], True), ([3.0, 3.0], True), ([3.0], False), ([0, 1], False)]
)
def test_a_constant_output_is_marked(output, is_constant):
    assert compare([np.array(output)], [np.array(output)]).is_constant == is_constant


@pytest.mark.parametrize("shape", [(1, 2), (2, 1), (2, 2)])
def test_one_or_two_scores_beside_equal_boxes_are_judged_alone(shape):
    unrelated, expected = (np.hstack([boxes(shape[0]), on_grid(logits(seed, *shape))]) for seed in (1, 3))
    assert not compare([unrelated], [expected]).ok


def test_a_small_value_beside_equal_ones_of_its_grid_may_be_a_step_off():
    assert compare([np.array([0, 90, 200]) * 0.03], [np.array([1, 90, 200]) * 0.03]).ok


def test_offsets_that_differ_from_channel_to_channel_do_not_hide_an_unrelated_model():
    def shifted(values):
        return [on_grid(values) + 100 * np.arange(10, dtype=np.float32)]

    assert not compare(shifted(logits(1, 200)), shifted(logits(0, 200))).ok
    assert compare(shifted(logits(0, 200) + 0.02 * logits(1, 200)), shifted(logits(0, 200))).ok
