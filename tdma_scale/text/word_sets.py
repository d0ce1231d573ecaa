"""The built-in templates and attributes. The `full` sets have the paper's counts, in our own words."""


def _split(text: str, separator: str) -> tuple[str, ...]:
    return tuple(entry.strip() for entry in text.strip().split(separator))


# The first four are the default. Each ends in the class name, so that a causal encoder
# computes all that comes before it once for every class.
_TEMPLATES = _split(
    """
    a photo of a {}
    a picture of a {}
    an image of a {}
    a snapshot of a {}
    a photograph showing a {}
    a camera shot of a {}
    a portrait of a {}
    a view of a {}
    a glimpse of a {}
    a scene with a {}
    a front view of a {}
    a side view of a {}
    a rear view of a {}
    an overhead view of a {}
    a distant view of a {}
    a partial view of a {}
    a wide shot of a {}
    a tight shot of a {}
    a zoomed picture of a {}
    a tilted picture of a {}
    a sharp picture of a {}
    a grainy picture of a {}
    a hazy picture of a {}
    a faded picture of a {}
    an overexposed picture of a {}
    a dimly lit picture of a {}
    a sunlit picture of a {}
    an indoor picture of a {}
    an outdoor picture of a {}
    a studio picture of a {}
    an amateur picture of a {}
    a professional picture of a {}
    a phone picture of a {}
    a magazine picture of a {}
    a thumbnail of a {}
    a video frame of a {}
    a postcard of a {}
    an illustration of a {}
    this picture shows a {}
    here we see a {}
    """,
    "\n",
)

_COMMON_COLORS = _split(
    """
    red, orange, yellow, green, blue, purple, pink, brown, black, white, gray, beige,
    gold, silver, turquoise, maroon, navy, olive
    """,
    ",",
)
_RARER_COLORS = _split(
    """
    crimson, scarlet, burgundy, ruby, cherry red, brick red, dark red, coral, salmon pink, rose,
    hot pink, pale pink, magenta, fuchsia, peach, apricot, amber, tangerine, rust, burnt orange,
    lemon yellow, mustard, cream, pale yellow, ochre, lime green, mint green, emerald, jade, forest green,
    moss green, sea green, dark green, light green, teal, cyan, aquamarine, sky blue, azure, cobalt,
    royal blue, steel blue, sapphire, dark blue, light blue, indigo, violet, lavender, lilac, mauve,
    plum, dark purple, tan, khaki, sand, caramel, chestnut, chocolate, mahogany, sepia,
    dark brown, light brown, copper, bronze, ivory, pearl, charcoal, slate, dark gray, light gray
    """,
    ",",
)
_COMMON_SIZES = _split("tiny, small, medium, big, large, huge", ",")
_RARER_SIZES = _split("miniature, little, enormous, giant, massive", ",")


def _colored(colors: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(f"{color} colored" for color in colors)  # "an orange cup" could name a fruit


def _sized(sizes: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(f"{size} sized" for size in sizes)


TEMPLATE_SETS = {"default": _TEMPLATES[:4], "full": _TEMPLATES}
ATTRIBUTE_SETS = {
    "default": _colored(_COMMON_COLORS) + _sized(_COMMON_SIZES),
    "colors": _colored(_COMMON_COLORS + _RARER_COLORS),
    "sizes": _sized(_COMMON_SIZES + _RARER_SIZES),
}
ATTRIBUTE_SETS["full"] = ATTRIBUTE_SETS["colors"] + ATTRIBUTE_SETS["sizes"]
ATTRIBUTE_SETS["none"] = ()  # a bank of the classes' own embeddings alone
