"""NumPy formulas in the place of cuDNN's fused kernels, which Paddle has only for a GPU.

Each takes its arguments in the order of Paddle's kernel, and like that one it finds the old running
statistics only in its outputs. They test the wiring, and say nothing of cuDNN.
"""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tests.paddle_resnet.engine.kernel_registry import register

PIXELS = (0, 1, 2)  # all axes but the channels
BN_ATTRIBUTES = {"momentum": float, "epsilon": float, "act_type": str}
BN_OUTPUTS = "out running_mean running_variance mean invstd reserve_space"
UNIT_ATTRIBUTES = {
    **dict.fromkeys(["stride", "stride_z", "padding", "dilation", "group"], int),
    **dict.fromkeys(["momentum", "epsilon"], float),
    "data_format": str,
    **dict.fromkeys(["fuse_add", "has_shortcut", "use_global_stats", "is_test", "use_addto"], bool),
    "act_type": str,
}
# A CPU has no float16 kernels for these, without which Paddle does not even trace them.
TRACED_IN_FLOAT16 = "conv2d batch_norm add relu matmul linear_v2"


def normalise(context, x, suffix=""):
    """Return BN's output for the batch's statistics, and store those for the backward pass."""
    mean = x.mean(PIXELS)
    invstd = 1 / np.sqrt(x.var(PIXELS) + context.get_attribute("epsilon"))
    context.write(f"mean{suffix}", mean)
    context.write(f"invstd{suffix}", invstd)
    return (x - mean) * invstd * context.read(f"scale{suffix}") + context.read(f"bias{suffix}")


def normalise_backward(context, x, gradient, suffix=""):
    """Store the gradients of BN's scale and bias, and return that of its input."""
    invstd = context.read(f"invstd{suffix}")
    normalised = (x - context.read(f"mean{suffix}")) * invstd
    context.write(f"scale{suffix}_grad", (gradient * normalised).sum(PIXELS))
    context.write(f"bias{suffix}_grad", gradient.sum(PIXELS))
    centred = gradient - gradient.mean(PIXELS) - normalised * (gradient * normalised).mean(PIXELS)
    return centred * invstd * context.read(f"scale{suffix}")


def run_bn(context, *, adds):
    x = context.read("x")
    total = normalise(context, x) + (context.read("z") if adds else 0)
    context.write("out", np.maximum(total, 0))
    context.allocate("reserve_space", shape=[1])
    momentum = context.get_attribute("momentum")
    batch_statistics = {"running_mean": x.mean(PIXELS), "running_variance": x.var(PIXELS, ddof=1)}
    for name, values in batch_statistics.items():
        running = context.allocate(name)
        running[...] = momentum * running + (1 - momentum) * values


def run_bn_backward(context, *, adds):
    gradient = context.read("out_grad") * (context.read("out") > 0)
    context.write("x_grad", normalise_backward(context, context.read("x"), gradient))
    if adds:
        context.write("z_grad", gradient)


def cut_windows(context, branch):
    """Return the padded input of the branch "x" or "z", and a view of its filter's windows."""
    size = context.read(f"filter_{branch}").shape[1]
    stride = context.get_attribute("stride" if branch == "x" else "stride_z")
    padding = context.get_attribute("padding")  # the kernel has this one value for both branches
    padded = np.pad(context.read(branch), [(0, 0), (padding, padding), (padding, padding), (0, 0)])
    windows = sliding_window_view(padded, (size, size), axis=(1, 2), writeable=True)
    return padded, windows[:, ::stride, ::stride]


def run_unit_branch(context, branch):
    _, windows = cut_windows(context, branch)
    weight = context.read(f"filter_{branch}")
    convolved = np.einsum("nhwcij,oijc->nhwo", windows, weight, optimize=True)
    context.allocate(f"conv_{branch}")[...] = convolved
    for name in ("running_mean", "running_var"):
        context.allocate(f"{name}_{branch}")[...] = np.nan  # fresh memory may hold anything
    return normalise(context, convolved, f"_{branch}")


def run_unit_branch_backward(context, branch, gradient):
    gradient = normalise_backward(context, context.read(f"conv_{branch}"), gradient, f"_{branch}")
    padded, windows = cut_windows(context, branch)
    weight = context.read(f"filter_{branch}")
    weight_gradient = np.einsum("nhwcij,nhwo->oijc", windows, gradient, optimize=True)
    context.write(f"filter_{branch}_grad", weight_gradient)
    padded[...] = 0  # it now collects the input's gradient
    for row, column in np.ndindex(weight.shape[1:3]):
        windows[..., row, column] += gradient @ weight[:, row, column]
    padding = context.get_attribute("padding")
    inner = slice(padding, -padding or None)
    context.write(f"{branch}_grad", padded[:, inner, inner])


def run_unit(context):
    total = run_unit_branch(context, "x")
    if context.get_attribute("has_shortcut"):
        total += run_unit_branch(context, "z")
    elif context.get_attribute("fuse_add"):
        total += context.read("z")
    context.write("out", np.maximum(total, 0))
    context.allocate("bit_mask")


def run_unit_backward(context):
    gradient = context.read("out_grad") * (context.read("out") > 0)
    run_unit_branch_backward(context, "x", gradient)
    if context.get_attribute("has_shortcut"):
        run_unit_branch_backward(context, "z", gradient)
    elif context.get_attribute("fuse_add"):
        context.write("z_grad", gradient)


def register_bn_kernels(name, dtype, *, adds):
    z = "z" if adds else ""
    register(
        name,
        dtype,
        lambda context: run_bn(context, adds=adds),
        f"x {z} scale bias old_mean old_variance",
        BN_ATTRIBUTES,
        BN_OUTPUTS,
    )
    register(
        f"{name}_grad",
        dtype,
        lambda context: run_bn_backward(context, adds=adds),
        "x scale bias out mean invstd reserve_space? out_grad",
        BN_ATTRIBUTES,
        f"x_grad {z and 'z_grad'} scale_grad bias_grad",
    )


def register_unit_kernels(dtype):
    register(
        "resnet_unit",
        dtype,
        run_unit,
        "x filter_x scale_x bias_x old_mean_x old_var_x "
        "z? filter_z? scale_z? bias_z? old_mean_z? old_var_z?",
        UNIT_ATTRIBUTES,
        "out bit_mask conv_x mean_x invstd_x running_mean_x running_var_x "
        "conv_z mean_z invstd_z running_mean_z running_var_z",
    )
    register(
        "resnet_unit_grad",
        dtype,
        run_unit_backward,
        "x filter_x conv_x scale_x bias_x mean_x invstd_x "
        "z? filter_z? conv_z? scale_z? bias_z? mean_z? invstd_z? out bit_mask out_grad",
        UNIT_ATTRIBUTES,
        "x_grad filter_x_grad scale_x_grad bias_x_grad "
        "z_grad filter_z_grad scale_z_grad bias_z_grad",
    )


@cache
def register_all():
    """Let this process run the fused operators in float32, and trace a network in float16."""
    for dtype in ("float32", "float16"):
        register_bn_kernels("fused_batch_norm_act", dtype, adds=False)
        register_bn_kernels("fused_bn_add_activation", dtype, adds=True)
        register_unit_kernels(dtype)
    for name in TRACED_IN_FLOAT16.split():
        register(name, "float16", kernel=None)
        register(f"{name}_grad", "float16", kernel=None)
