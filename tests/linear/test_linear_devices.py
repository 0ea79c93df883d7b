"""The convolution and linear attention with two GPUs in one process."""

import pytest
from linear_oracle import assert_accurate, build, each_config


@pytest.mark.cuda
@each_config(["delta", "conv"])
def test_tensors_on_a_device_that_is_not_current(other_device, config):
    assert_accurate(build(config, other_device, [5, 40]))
