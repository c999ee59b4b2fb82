"""The imports, classes and functions that a generated program may name. It is given only those it needs."""

import re

MODULES = """argparse array builtins collections contextvars copy dataclasses decimal enum fractions functools
heapq inspect itertools json math numpy operator os string sys threading torch types weakref""".split()

_SOURCE = """
def data(rows, start, requires_grad=False):
    x = torch.linspace(0.25 + start / 16, 1.5, rows * 2).view(rows, 2)
    return x.clone().requires_grad_(requires_grad)

def train(function, x, /, *args, **kwargs):
    results = function(x, *args, **kwargs)
    losses = [
        (y.flatten() * torch.linspace(1, 2.3 + n, y.numel())).sum()
        for n, y in enumerate(results)
        if torch.is_tensor(y) and y.requires_grad
    ]
    if losses:
        sum(losses).backward()
    return results, x.grad

def show(step):
    try:
        print(step())
    except Exception as error:
        print(repr(error))

weight = torch.tensor([0.5, 1.25], requires_grad=True)

def digest(text):
    return sum(text.encode()) % 23

def holding(owner, gain):
    owner.gain = gain
    return owner

class Plain:
    __match_args__ = ("gain",)
    def __init__(self, gain):
        self.gain = gain

class Slotted:
    __slots__ = __match_args__ = ("gain", "extra")
    def __init__(self, gain):
        self.gain = gain

class Valued(Plain):
    def __eq__(self, other):
        return type(other) is Valued and vars(self) == vars(other)
    def __repr__(self):
        return f"Valued({vars(self)})"

class AlwaysEqual(Plain):
    def __eq__(self, other):
        return isinstance(other, AlwaysEqual)
    def __hash__(self):
        return 1

class WithProperty(Plain):
    gain = property(operator.attrgetter("_gain"), lambda self, gain: setattr(self, "_gain", gain))

class Field:
    def __get__(self, owner, kind):
        return self if owner is None else owner.__dict__["stored"]
    def __set__(self, owner, value):
        owner.__dict__["stored"] = value

class WithDescriptor(Plain):
    gain = Field()

class WithCache:
    def __init__(self, source):
        self.source = source
    @functools.cached_property
    def gain(self):
        return self.source

class Forwarding:
    def __init__(self, gain):
        self.table = {"gain": gain}
    def __getattr__(self, name):
        if name == "table" or name not in self.table:
            raise AttributeError(name)
        return self.table[name]

class Renaming:
    def __init__(self, gain):
        self.old_gain = gain
    def __getattribute__(self, name):
        return object.__getattribute__(self, "old_" + name if name == "gain" else name)

class AttributeDict(dict):
    __getattr__ = dict.get

class Text(str):
    pass

class Items(list):
    pass

class Indexed(Plain):
    def __getitem__(self, index):
        return [self.gain, 7][index]
    def __len__(self):
        return len(vars(self)) + 1

class Getter(Plain):
    def __call__(self):
        return self.gain

@dataclasses.dataclass
class Record:
    gain: object
    other: int = 1

@dataclasses.dataclass(frozen=True)
class FrozenRecord:
    gain: object
    other: int = 1

@dataclasses.dataclass(slots=True)
class SlottedRecord:
    gain: object
    other: int = 1

Pair = collections.namedtuple("Pair", "gain other")

Level = enum.IntEnum("Level", "LOW MIDDLE HIGH")

token = object()

key_tensor = torch.zeros(1)

key_module = torch.nn.Identity()

referents = []

def kept(referent):
    referents.append(referent)
    return referent

def enclosing(gain):
    return lambda: gain

def context_variable(gain):
    variable = contextvars.ContextVar("gain")
    variable.set(gain)
    return variable

def gain_of(gain=3, **others):
    return gain

def first_of(first, *others):
    return first

def match_keyword(subject):
    match subject:
        case object(gain=found):
            return found
    return 3

def match_position(subject, kind):
    match subject:
        case kind(found):
            return found

def match_mapping(subject):
    match subject:
        case {"gain": found}:
            return found
    return 3

def match_sequence(subject):
    match subject:
        case [found, *_]:
            return found
    return 3

def match_number(subject):
    match subject:
        case 0 | 4:
            return 5
        case bool():
            return 6
        case int(whole):
            return whole + 1
        case float():
            return 2
    return 3

@functools.singledispatch
def by_type(value):
    return 2
by_type.register(int, lambda value: 5)
by_type.register(float, lambda value: 7)

def attempt(step):
    try:
        return step()
    except (ArithmeticError, AttributeError, LookupError, NameError, ValueError):
        return 3
"""

DEFINITIONS = {
    re.search(r"^(?:def |class )?(\w+)", text, re.MULTILINE)[1]: text
    for text in _SOURCE.strip().split("\n\n")
}


def _names(source):
    return set(re.findall(r"(?<![\w.])\w+", source))


def definitions_for(source):
    """The statements that must come before it."""
    names, needed = _names(source), []
    for name, text in reversed(DEFINITIONS.items()):  # Each needs only earlier ones.
        if name in names:
            names |= _names(text)
            needed.insert(0, text)
    return [f"import {', '.join(name for name in MODULES if name in names)}", *needed]
