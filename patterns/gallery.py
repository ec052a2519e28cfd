"""Ready-made patterns. Each is a few lines to copy from; `border` is as in `Pattern`."""

from collections.abc import Callable, Sequence

from graphattn.errors import InputError, check_count
from graphattn.patterns.kernel import Kernel
from graphattn.patterns.pattern import Pattern
from graphattn.patterns.shape import Shape

Border = str | Sequence[str]


def octagon(order: int = 2, reach: int = 1, *, border: Border = "clip") -> Pattern:
    """PAT's doughnut: an octagon `2·order` cells wide hears one that is `reach` rings wider.

    Examples:
        >>> print(octagon())
        . . s s . .
        . s U U s .
        s U U U U s
        s U U U U s
        . s U U s .
        . . s s . .
    """

    def rings(n: int) -> Shape:
        return Shape.from_predicate(lambda r, c: abs(r + 0.5) + abs(c + 0.5) <= n, reach=n)

    outer = check_count("order", order) + check_count("reach", reach, 0)
    return Pattern(Kernel(rings(order), rings(outer)), border=border)


def square(update: int = 4, sensor: int = 6, *, border: Border = "clip") -> Pattern:
    """A square of side `update` hears the concentric square of side `sensor`.

    Examples:
        >>> print(square(1, 3))
        s s s
        s U s
        s s s
    """
    inner, outer = Shape.box(update, update), Shape.box(sensor, sensor)
    if sensor < update or (sensor - update) % 2:
        raise InputError(
            "a square's sensor side must be at least its update side, and both odd or both even, "
            f"got update={update} and sensor={sensor}"
        )
    return Pattern(Kernel(inner, outer), border=border)


def window(size: int = 7, *, border: Border = "clip") -> Pattern:
    """Swin's windows: the cells of each square hear one another.

    Examples:
        >>> window(7) == square(7, 7)
        True
    """
    box = Shape.box(size, size)
    return Pattern(Kernel(box, box), border=border)


def shifted_window(size: int = 7, shift: int | None = None, *, border: Border = "clip") -> Pattern:
    """Swin's shifted windows: `window` moved by `shift` cells, half a window by default.

    Examples:
        >>> shifted_window(7).offset
        (3, 3)
    """
    box = Shape.box(size, size)
    shift = size // 2 if shift is None else shift
    return Pattern(Kernel(box, box), offset=(shift, shift), border=border)


def halo(size: int = 8, reach: int = 3, *, border: Border = "clip") -> Pattern:
    """HaloNet's blocks: a square hears itself and a rim `reach` cells wide.

    Examples:
        >>> len(halo(8, 3).kernels[0].sensor)
        196
    """
    block = Shape.box(size, size)
    return Pattern(Kernel(block, block.dilate(reach)), offset=(0, 0), border=border)


def neighbourhood(size: int = 7, dilation: int = 1, *, border: Border = "slide") -> Pattern:
    """Neighbourhood attention: each cell hears the nearest `size×size` cells, `dilation` apart.

    Examples:
        >>> print(neighbourhood(3, dilation=2))
        s . s . s
        . . . . .
        s . U . s
        . . . . .
        s . s . s
    """
    return Pattern(Kernel(Shape.box(1, 1), Shape.box(size, size).spread(dilation)), border=border)


def cross(reach: int = 2, *, border: Border = "clip") -> Pattern:
    """Each cell hears `reach` cells each way along its row and its column.

    Examples:
        >>> print(cross(1))
        . s .
        s U s
        . s .
    """
    bar = Shape.box(1, 2 * check_count("reach", reach, 0) + 1)
    return Pattern(Kernel(Shape.box(1, 1), bar | bar.rotate()), border=border)


def hexagon(side: int = 2, *, border: Border = "clip") -> Pattern:
    """A honeycomb of hexagons `2·side` rows high, each hearing the cells that touch it.

    Examples:
        >>> print(hexagon())
        . . s s s s . .
        . s U U U U s .
        s U U U U U U s
        s U U U U U U s
        . s U U U U s .
        . . s s s s . .
    """

    def inside(r: int, c: int) -> bool:
        return abs(r + 0.5) < side and abs(r + 0.5) + abs(c + 0.5) < 2 * side

    cell = Shape.from_predicate(inside, reach=2 * check_count("side", side))
    touching = Shape.box(1, 3) | Shape.box(3, 1)
    return Pattern(Kernel(cell, cell.dilate(touching)), border=border)


def disc(radius: int = 3, *, border: Border = "clip") -> Pattern:
    """Each cell hears the cells within `radius` of it.

    Examples:
        >>> len(disc(3).kernels[0].sensor)
        29
    """
    round_ = Shape.from_predicate(lambda r, c: r * r + c * c <= radius * radius, reach=radius)
    return Pattern(Kernel(Shape.box(1, 1), round_), border=border)


def causal(length: int = 16, *, border: Border = "clip") -> Pattern:
    """A 1-D window: each step of a sequence hears itself and the `length − 1` steps before it.

    `border` cannot be `"slide"` or `"wrap"`, which would let the first steps hear later ones.

    Examples:
        >>> print(causal(4))
        s s s U
    """
    past = Shape(range(1 - check_count("length", length), 1))
    if length == 1:  # its shape cannot tell which way time runs, so its border does
        return Pattern(Kernel(past, past), border="causal")
    pattern = Pattern(Kernel(Shape([0]), past), border=border)
    if pattern.border[0] in ("slide", "wrap"):
        raise InputError(
            f"causal needs border='clip': with {border!r} the first steps would hear the future"
        )
    return pattern


def video(size: int = 4, reach: int = 1, *, border: Border = "clip") -> Pattern:
    """A 3-D window: a square of one frame hears the same square `reach` frames each way.

    Examples:
        >>> video(4).lattice
        ((1, 0, 0), (0, 4, 0), (0, 0, 4))
    """
    tube = Shape.box(2 * check_count("reach", reach, 0) + 1, size, size)
    return Pattern(Kernel(Shape.box(1, size, size), tube), border=border)


def dilated_neighbourhood(size: int = 7, dilation: int = 2, *, border: Border = "slide") -> Pattern:
    """Dilated neighbourhood attention: `neighbourhood` with its sensors spread out.

    Examples:
        >>> dilated_neighbourhood() == neighbourhood(7, dilation=2)
        True
    """
    return neighbourhood(size, dilation, border=border)


def neighbourhood_1d(
    size: int = 7, dilation: int = 1, stride: int = 1, *, border: Border = "slide"
) -> Pattern:
    """One axis of a neighbourhood, to multiply with others: `stride` cells share each window.

    With `border="causal"` a window ends at the last of those cells, and none hears a later one.

    Examples:
        >>> print(neighbourhood_1d(4, stride=2))
        s U U s
        >>> neighbourhood_1d(7) * neighbourhood_1d(7) == neighbourhood(7)
        True
    """
    if check_count("stride", stride) > check_count("size", size):
        raise InputError(f"the stride must be at most the size, {size}, got {stride}")
    group, sensor = Shape.box(stride).spread(dilation), Shape.box(size).spread(dilation)
    updates = [group]
    if border in ("causal", ("causal",), ["causal"]):
        updates = [Shape([cell]) for cell in group]
        sensor = sensor.shift(group.cells[-1][0] - sensor.cells[-1][0])
    if stride == 1:
        return Pattern(Kernel(group, sensor), border=border)
    kernels = [Kernel(u, sensor).shift(phase) for u in updates for phase in range(dilation)]
    return Pattern(*kernels, offset=0, border=border)


GALLERY: dict[str, Callable[..., Pattern]] = {
    make.__name__: make
    for make in (
        *(octagon, square, window, shifted_window, halo, neighbourhood, dilated_neighbourhood),
        *(cross, hexagon, disc, causal, video, neighbourhood_1d),
    )
}
