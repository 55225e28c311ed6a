"""Times a layer's three products in each width, beside the estimate that `AutoPrecision` chooses by."""

import time

import tabane as tb
from tabane import ir
from tabane.devices import get_device
from tabane.nn import functional as F
from tabane.tensors.modes import changed

LINEAR = [(64, 128, 128), (256, 256, 256), (2048, 256, 704), (2048, 704, 256), (32, 2048, 2048), (2048, 1024, 1024)]
CONVOLUTIONS = [(128, 28, 16), (128, 14, 32), (128, 7, 64), (64, 24, 64), (64, 12, 128), (64, 6, 256), (64, 3, 512)]


def seconds(function, x, w):
    def once():
        start = time.perf_counter()
        y, pull = tb.vjp(function, x, w)
        tb.eval((y * y).sum(), [(each * each).sum() for each in pull(y)])
        return time.perf_counter() - start

    return min(once() for _ in range(12))


def estimate(function, x, w, width):
    [node] = [node for node in function(x, w)._value.call.operation.program.nodes if node.primitive.heavy]
    cotangents = node.primitive.gradient(ir.placeholder(node.type), node, *node.operands, **node.params)
    products = [node, *(each.operands[0] if each.primitive is ir.transpose else each for each in cotangents)]
    return sum(get_device("cpu").product_time(each, width) for each in products)


def report(name, function, x, w):
    tb.eval(x, w)
    exact, line = seconds(function, x, w), ""
    for width in (tb.bfloat16, tb.int8):
        with changed(precision=width):
            measured = exact / seconds(function, x, w)
        line += f"  {width} {measured:4.2f}x ({estimate(function, x, w, None) / estimate(function, x, w, width):4.2f})"
    print(f"{name:34} {exact * 1e3:6.2f} ms{line}")


def main():
    print("float32's time, then each width's measured speed-up and, in brackets, the estimated one")
    for rows, inputs, outputs in LINEAR:
        x, w = tb.random.normal((rows, inputs)), tb.random.normal((outputs, inputs))
        report(f"{rows} rows, {inputs} to {outputs}", F.linear, x, w)
    for images, size, channels in CONVOLUTIONS:
        # Between the layers of a network, the channels lie last.
        x, w = tb.random.normal((images, size, size, channels)), tb.random.normal((channels, channels, 3, 3))
        layer = tb.compile(lambda x, w: tb.moveaxis(F.conv2d(tb.moveaxis(x, 3, 1), w, padding=1), 1, 3))
        report(f"{images} images of {size} pixels, {channels} wide", layer, x, w)


if __name__ == "__main__":
    main()
