import subprocess
import sys

import pytest
from timm.data import ImageNetInfo

from tdma_scale.errors import UserError
from tdma_scale.text.bank import check_prompts
from tdma_scale.text.class_texts import is_meaningful
from tdma_scale.text.word_sets import ATTRIBUTE_SETS, TEMPLATE_SETS


def sentences(*arguments):
    prompts = check_prompts(*arguments)
    return prompts.fill([prompts.variant_form(variant) for variant in range(prompts.variants)])


def test_built_in_sets_have_the_documented_counts_and_pass_the_checks():
    assert {name: len(entries) for name, entries in TEMPLATE_SETS.items()} == {"default": 4, "full": 40}
    counts = {name: len(entries) for name, entries in ATTRIBUTE_SETS.items()}
    assert counts == {"default": 24, "colors": 88, "sizes": 11, "full": 99, "none": 0}
    assert check_prompts(["bull"], list(TEMPLATE_SETS["full"]), list(ATTRIBUTE_SETS["full"])).variants == 3960


def test_variants_run_through_the_attributes_of_each_template():
    assert sentences(["bull"], ["a {}", "my {}."], ["red", "big"]) == [
        "a red bull",
        "a big bull",
        "my red bull.",
        "my big bull.",
    ]


@pytest.mark.parametrize(
    ("attribute", "expected"),
    [
        ("rusty", "a rusty car"),
        ("black and white", "a black and white car"),
        ("old", "a old car"),
        ("at night", "a car at night"),
        ("covered in mud", "a car covered in mud"),
        ("{} at night", "a car at night"),
        ("old {} parked", "a old car parked"),
        ("mother of pearl {}", "a mother of pearl car"),
    ],
)
def test_where_an_attribute_goes(attribute, expected):
    assert sentences(["car"], ["a {}"], [attribute]) == [expected]


def test_class_texts_stay_text_and_may_repeat():
    assert sentences(["set {} {0}", "crane", "crane"], ["a {}"], ["big"]) == [
        "a big set {} {0}",
        "a big crane",
        "a big crane",
    ]


def test_untidy_input_equals_tidy_input():
    untidy = check_prompts(["\ufeffcafe\u0301\r\n", "sea_lion"], [" a  {}\n"], ["dark\u00a0red "])
    assert untidy == check_prompts(["café", "sea lion"], ["a {}"], ["dark red"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"templates": ["a photo"]}, "has no {}"),
        ({"templates": ["a {name}"]}, "braces"),
        ({"templates": ["a {} and a {}"]}, "braces"),
        ({"templates": ["a {{}}"]}, "braces"),
        ({"templates": "a photo of a {}"}, "as a list"),
        ({"templates": []}, "empty"),
        ({"attributes": "colours"}, "default, colors, sizes, full, none"),
        ({"attributes": ["red", " red"]}, "'red' is listed twice"),
        ({"attributes": ["{}"]}, "no words"),
        ({"attributes": [" "]}, "some text"),
        ({"attributes": [False]}, "in quotes"),
        ({"class_texts": "bull"}, "must be a list"),
        ({"class_texts": []}, "must be a list"),
        ({"class_texts": ["bull", "ox", "_"]}, "Class 2 .* empty name"),
        ({"class_texts": ["0", "1", "background"]}, "2 of the 3 .* --class-names"),
        ({"class_texts": range(10)}, "--class-names"),
        ({"class_texts": ["ox"] * 5000, "templates": "full", "attributes": "full"}, "19,800,000 vectors"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(UserError, match=message):
        check_prompts(**{"class_texts": ["bull"]} | arguments)


@pytest.mark.parametrize(
    "text",
    [
        "zero",
        "seven",
        "ox",
        "bee",
        "facade",
        "Boeing 747",
        "001.Albatross",
        "t-shirt",
        "label",
        "猫",
        "кот",
        "हाथी",
    ],
)
def test_meaningful_names(text):
    assert is_meaningful(text)


@pytest.mark.parametrize(
    "text",
    [
        *("0", "17", "1.5", "n01440764", "class_3", "Class3", "class A", "LABEL_12", "c7", "B", "SKU-1234"),
        *("AB1234", "/m/01g317", "9f86d081884c", "123e4567-e89b-12d3-a456-426614174000", "???", "१२"),
    ],
)
def test_meaningless_names(text):
    assert not is_meaningful(text)


def test_imagenet_names_are_all_meaningful_and_its_ids_are_not():
    info = ImageNetInfo()
    assert all(map(is_meaningful, info.label_descriptions()))
    assert not any(map(is_meaningful, info.label_names()))


def test_a_few_odd_names_pass():
    assert check_prompts(["glider", "747", "biplane"]).class_texts == ("glider", "747", "biplane")


def test_checking_imports_no_torch():
    code = (
        "import sys; from tdma_scale.text.bank import bank_path, check_prompts;"
        "check_prompts(['ox']); bank_path(['ox']); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
