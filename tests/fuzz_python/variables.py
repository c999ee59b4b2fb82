"""A value that a function depends on: its root, the holders around it, its read, and the ways it changes."""

import math
import re
from dataclasses import dataclass, replace

from fuzz_python import places
from fuzz_python.arithmetic import Number

INTS = "2 3 4 5 6 7 8 9 10 12 17 30".split()
ODD_INTS = "0 0 0 1 1 -1 -2 -7 True 2**31 2**53+1 2**64".split()
FLOATS = "0.1 0.25 0.3 0.35 0.5 0.7 1.0 1.5 2.0 2.5 3.5 7.0 30.0".split()
ODD_FLOATS = "0.0 0.0 -0.0 -0.0 -0.5 -2.5 math.inf math.inf -math.inf math.nan 1e-9 1e18 2".split()
OF_ANY_TYPE = "2 2.0 True 1 1.0 0 False -0.0 3 None Level.MIDDLE numpy.float64(2) numpy.int64(3)".split()
TEXTS = ["'mean'", "'sum'", "'none'", "''", "b'sum'", "None"]
TENSORS = [f"torch.tensor([{a}, {b}])" for a, b in [(1.0, 2.0), (1.0, 2.0), (0.5, 3.0), (4.0, 0.25), (2, 3)]]
TENSORS += ["torch.ones(1)", "torch.ones(2).double()", "torch.ones(4)[::2]"]
TENSORS += [f"torch.nn.Parameter(torch.full((2,), {value}))" for value in (1.5, 1.5, 2.5)]
FUNCTIONS = ["torch.exp", "torch.tanh", "torch.Tensor.sqrt", "torch.nn.Tanh()", "torch.nn.Softplus(2)"]
FUNCTIONS += ["torch.nn.Softplus(3)", "(lambda y: y * 2)", "(lambda y: y * 3)", "(lambda y, k=4: y * k)"]
FUNCTIONS += ["functools.partial(torch.mul, other=2)", "operator.methodcaller('mul', 3)", "operator.neg"]

_PLAIN = frozenset({"text", "equality", "hash", "copy", "json"})
WRITES_TO_A_TENSOR = (
    "$p.data.mul_(2)",
    "$p.detach().add_(1)",
    "$p.data = $p.data + 1",
    "$p.requires_grad_(not $p.requires_grad)",
)


@dataclass(frozen=True)
class Content:
    """A kind of innermost value. `type` is that of `arithmetic`, if it is a number."""

    usual: list
    odd: list
    traits: frozenset
    type: str = ""

    def draw(self, random, odd_share):
        return random.choice(self.odd if self.odd and random.random() < odd_share else self.usual)


CONTENTS = {
    "int": Content(INTS, ODD_INTS, _PLAIN, "i"),
    "float": Content(FLOATS, ODD_FLOATS, _PLAIN - {"hash"}, "f"),  # A NaN's hash is its address.
    "any": Content(OF_ANY_TYPE, [], _PLAIN - {"json"}, "f"),
    "text": Content(TEXTS, [], _PLAIN - {"json"}),
    "tensor": Content(TENSORS, [], frozenset({"object", "identity", "tensor"})),
    "function": Content(FUNCTIONS, [], frozenset({"object", "identity"})),
}


def fill(template, **texts):
    return re.sub(r"\$([pvn])", lambda hole: texts.get(hole[1], hole[0]), template)


def traits_of(holders, content):
    """Those of a nest of holders, outermost first, around that kind of content."""
    if not holders:
        return CONTENTS[content].traits
    inner, own = traits_of(holders[1:], content), holders[0].traits
    is_numeric = len(holders) == 1 and CONTENTS[content].type
    return own - (_PLAIN - inner) | {"object"} | ({"numbers"} if is_numeric else set())


def _choose(random, table, traits):
    """First what it needs and then the entry, so that a rare trait is used as often as a common one."""
    groups = [texts for needs, texts in table.items() if traits.issuperset(needs.split())]
    return (
        random.choice(random.choices(groups, [len(group) ** 0.5 for group in groups])[0]) if groups else None
    )


@dataclass(frozen=True)
class Change:
    """Something done to a variable, at a depth in its nest. `pick` chooses among the ways to do it."""

    name: str
    how: str
    depth: int
    value: str
    pick: int


@dataclass(frozen=True)
class Variable:
    name: str
    content: str
    first: str
    second: str  # What the last object of its pool holds. The other two are equal.
    root: places.Root = places.ARGUMENT
    root_read: str = "$n"
    holders: tuple = ()
    reads: tuple = ()
    summary: str = ""
    depth: int = 0  # That of the summary and the pool.
    has_pool: bool = False

    @property
    def is_plain(self):
        return self.root is places.ARGUMENT and not self.holders and not self.has_pool

    @property
    def type(self):
        return "i" if self.summary else CONTENTS[self.content].type

    def number(self, values):
        """As `arithmetic` sees it. Summaries and counters stay below 32, but for some lengths."""
        given = [eval(text, {"math": math}) for text in values if self.content in ("int", "float")]
        samples = {*range(-1, 4), 15, 31} | (set() if self.summary else {-0.5, 0.5, *given})
        samples |= {600_000} if any("range" in holder.build for holder in self.holders) else set()
        return Number(f"{self.name}_read", self.type, tuple(samples))

    def _built(self, value, start, stop=None):
        for holder in reversed(self.holders[start:stop]):
            value = fill(holder.build, v=value)
        return value

    def _path(self, depth, is_inside):
        path = self.root.reads[0] if is_inside else self.root.get
        for holder in self.holders[:depth]:
            path = fill(holder.get, p=path)
        return path

    def _assignment(self, depth, text, pick, is_inside):
        """Puts an object at that depth. Immutable holders above it are built anew."""
        while depth and not self.holders[depth - 1].stores:
            depth, text = depth - 1, self._built(text, depth - 1, depth)
        if not depth:
            return fill(self.root.inner_store if is_inside else self.root.store, v=text)
        stores = self.holders[depth - 1].stores
        return fill(stores[pick % len(stores)], p=self._path(depth - 1, is_inside), v=text)

    def _look_alike(self, depth, pick):
        """Another type of holder that is read in the same way, and shows no more of its address."""
        holder = self.holders[depth]
        needs = holder.traits & ({"identity", "hash", "text"} if self.summary else {"identity", "hash"})
        others = [
            other
            for other in places.HOLDERS
            if other.get == holder.get
            and other.traits >= needs
            and other.traits & {"numeric", "keyed"} <= holder.traits
            and ("range" in other.build) <= ("range" in holder.build)
        ]
        if _stores_in_its_class(holder):  # Later programs would see a store in a library's class.
            others = list(filter(_stores_in_its_class, others))
        return others[pick % len(others)]

    def statement(self, change, is_inside=False):
        """A change that this nest does not allow becomes a plain store."""
        how, pick, value, bottom = change.how, change.pick, change.value, len(self.holders)
        depth = min(change.depth, bottom)
        holder = self.holders[depth] if depth < bottom else None
        if how == "reshape" and holder and holder.reshapes:
            text = fill(holder.reshapes[pick % len(holder.reshapes)], p=self._path(depth, is_inside))
        elif how == "remove" and self.root.remove and not is_inside:
            text = self.root.remove
        elif how == "write" and self.content == "tensor":
            text = fill(WRITES_TO_A_TENSOR[pick % len(WRITES_TO_A_TENSOR)], p=self._path(bottom, is_inside))
        elif how == "swap" and self.has_pool:
            text = self._assignment(self.depth, f"$n_pool[{pick % 3}]", pick // 3, is_inside)
        elif how == "look-alike" and holder:
            built = fill(self._look_alike(depth, pick).build, v=self._built(value, depth + 1))
            text = self._assignment(depth, built, pick, is_inside)
        elif how == "count" and self.content in ("int", "float") and not self.root.values:
            text = self._assignment(bottom, f"{self._path(bottom, is_inside)} + 1", pick, is_inside)
        elif how == "rebuild":
            text = self._assignment(depth, self._built(value, depth), pick, is_inside)
        else:
            text = self._assignment(bottom, value, pick, is_inside)
        return fill(text, n=self.name)

    def preparation(self):
        """The statements that make what it needs before it is stored."""
        first, second = (self._built(value, self.depth) for value in (self.first, self.second))
        lines = [f"$n_pool = [{first}, {first}, {second}]"] * self.has_pool
        lines += [f"$n_first = {first}"] * ("$n_first" in self.summary)
        lines += [line for name, line in places.TABLES.items() if name in self.summary]
        return [fill(line, n=self.name) for line in lines]

    def initial(self):
        return (
            self._built(f"{self.name}_pool[0]", 0, self.depth)
            if self.has_pool
            else self._built(self.first, 0)
        )

    def read(self):
        text = self.root_read
        for read in (*self.reads[: self.depth], self.summary) if self.summary else self.reads:
            text = fill(read, p=text)
        return fill(text, n=self.name)

    def smaller(self):
        if not self.is_plain and self.type and not self.summary:
            yield Variable(self.name, self.content, self.first, self.second)
        if self.root is not places.ARGUMENT:
            yield replace(self, root=places.ARGUMENT, root_read="$n")
        for n, holder in enumerate(self.holders):
            holders, reads = (items[:n] + items[n + 1 :] for items in (self.holders, self.reads))
            if not self.summary or n != self.depth:
                yield replace(self, holders=holders, reads=reads, depth=self.depth - (n < self.depth))
            if self.reads[n] != holder.get:
                yield replace(self, reads=(*self.reads[:n], holder.get, *self.reads[n + 1 :]))
        if self.has_pool and not _needs_pool(self.summary):
            yield replace(self, has_pool=False)
        if self.root_read != self.root.reads[0]:
            yield replace(self, root_read=self.root.reads[0])

    def _draw(self, random, history):
        """Zeros, infinities and their like come mostly after the usual ones have made a symbol."""
        if self.root.values:
            return random.choice(self.root.values)
        return CONTENTS[self.content].draw(random, 0.35 if len(history) > 2 else 0.1)

    def random_change(self, random, history):
        """`history` has the values so far, to which it may go back."""
        weights = {"store": 10, "rebuild": 3, "remove": 0.3, "swap": 12 * self.has_pool}
        weights |= {"look-alike": 1.5, "reshape": 6 if self.summary else 1} if self.holders else {}
        weights |= {"write": 6} if self.content == "tensor" else {}
        (how,) = random.choices(list(weights), list(weights.values()))
        is_old = random.random() < (0.15 if how == "store" else 0.4)
        value = random.choice(history[-2:]) if is_old else self._draw(random, history)
        depth = (
            self.depth if self.summary and random.random() < 0.5 else random.randrange(len(self.holders) or 1)
        )
        return Change(self.name, how, depth, value, random.randrange(720))


def _stores_in_its_class(holder):
    return any("type($p)" in store for store in holder.stores)


def _needs_pool(summary):
    return any(name in summary for name in ("$n_pool", *places.TABLES))


def _can_hold(holder, holders, content):
    if "numeric" in holder.traits:
        return not holders and content in ("int", "float")
    return "keyed" not in holder.traits or traits_of(holders, content) & {"identity", "hash"}


def plain_number(random, name):
    content = random.choice(["int", "float"])
    return Variable(name, content, *random.sample(CONTENTS[content].usual, 2))


def random_variable(random, name):
    if random.random() < 0.1:
        root = random.choice(places.SETTINGS)
        return Variable(name, "int", *random.sample(root.values, 2), root, random.choice(root.reads))
    (content,) = random.choices(list(CONTENTS), [6, 5, 2, 1, 4, 1])
    root, holders, reads = random.choice(places.ROOTS), (), ()
    for _ in range(random.choice([0, 1, 1, 1, 2, 2, 3])):
        holders = (random.choice([h for h in places.HOLDERS if _can_hold(h, holders, content)]), *holders)
        read = random.random() < 0.65 and _choose(random, places.READS, traits_of(holders, content))
        reads = (read or holders[0].get, *reads)
    depth = random.randrange(len(holders) + (content == "tensor" or not holders or random.random() < 0.3))
    traits = traits_of(holders[depth:], content)
    summary = _choose(random, places.SUMMARIES, traits) if content == "text" or random.random() < 0.35 else ""
    has_pool = _needs_pool(summary) or ("object" in traits and random.random() < 0.15)
    first, second = random.sample(CONTENTS[content].usual, 2)
    root_read = random.choice([root.reads[0], *root.reads])
    return Variable(name, content, first, second, root, root_read, holders, reads, summary, depth, has_pool)
