"""Where a value lives, and how it is read: tables of source text.

A function reaches a *root*, such as an argument or a global. That holds the value itself, or a nest of
*holders* around it. Each holder has traits, and any *read* that needs only those traits takes the content out
of it. A *summary* instead makes a small int of a whole object, as `len` or `==` does.

In the text, `$p` is the object at hand, `$v` a content, and `$n` the name of the variable.
"""

from dataclasses import dataclass


def _lines(text):
    return tuple(line.strip() for line in text.strip().splitlines())


@dataclass(frozen=True)
class Root:
    """`get`, `store`, `remove` and `restore` are for code outside the function, and the rest for inside."""

    reads: tuple = ("$n",)
    get: str = "$n"
    store: str = "$n = $v"
    inner_store: str = "$n = $v"
    remove: str = ""
    restore: str = ""
    scope: str = ""  # How the function comes by the name.
    values: tuple = ()  # All that it can hold, if it cannot hold just any object.


def _shared(get, *reads, store="", **others):
    """A root that has the same name inside the function and outside."""
    store = store or f"{get} = $v"
    return Root((get, *reads), get, store, store, **others)


def _library_attribute(module, *reads):
    return _shared(
        f"{module}.$n", *reads, remove=f"del {module}.$n", restore=f"vars({module}).pop('$n', None)"
    )


def _setting(get, store="", values="False True", reads=()):
    """The first value is the default."""
    store, values = store or f"{get} = $v", tuple(values.split())
    return _shared(get, *reads, store=store, restore=store.replace("$v", values[0]), values=values)


ARGUMENT = Root(scope="argument")
GLOBAL = Root(("$n", "globals()['$n']", "(lambda: $n)()", "eval('$n')"), remove="del $n", scope="global")
ROOTS = (
    *[ARGUMENT] * 5,
    *[GLOBAL] * 3,
    Root(("$n", "locals()['$n']"), scope="keyword"),
    Root(("others['$n']", "others.get('$n')"), inner_store="others['$n'] = $v", scope="other keyword"),
    Root(get="plain.__kwdefaults__['$n']", store="plain.__kwdefaults__['$n'] = $v", scope="default"),
    *[Root(get="$n_cell.cell_contents", store="$n_cell.cell_contents = $v", scope="nonlocal")] * 2,
    *[Root(("self.$n",), "owner.$n", "owner.$n = $v", "self.$n = $v", "del owner.$n", scope="self")] * 3,
    Root(("self.$n", "type(self).$n"), "Owner.$n", "Owner.$n = $v", "Owner.$n = $v", scope="self"),
    _shared("f.$n", "getattr(f, '$n', 3)", remove="del f.$n", scope="wrapper"),
    _library_attribute("builtins", "$n"),
    _library_attribute("torch", "getattr(torch, '$n', 3)"),
    _library_attribute("string", "sys.modules['string'].$n", "__import__('string').$n"),
)

ENVIRONMENT = _shared(
    "int(os.environ['$n'])",
    "int(os.getenv('$n', '3'))",
    "int(os.environb[b'$n'])",
    "int(os.environ.copy().get('$n', 3))",
    "int(os.path.expandvars('${$n}'))",
    "2 + ('$n' in os.environ)",
    store="os.environ['$n'] = str($v)",
    remove="del os.environ['$n']",
    restore="os.environ.pop('$n', None)",
    values=("2", "3", "5", "0", "8"),
)
SETTINGS = (
    *[ENVIRONMENT] * 4,
    _setting("torch.are_deterministic_algorithms_enabled()", "torch.use_deterministic_algorithms($v)"),
    _setting("torch.is_warn_always_enabled()", "torch.set_warn_always($v)"),
    _setting("torch.is_anomaly_check_nan_enabled()", "torch.set_anomaly_enabled(False, $v)", "True False"),
    _setting("torch.is_autocast_cache_enabled()", "torch.set_autocast_cache_enabled($v)", "True False"),
    _setting("torch.backends.cudnn.benchmark"),
    _setting("torch.backends.cudnn.deterministic"),
    _setting("torch.backends.cudnn.enabled", values="True False"),
    _setting("torch.backends.mkldnn.enabled", values="True False"),
    _setting(
        "torch.backends.cuda.flash_sdp_enabled()", "torch.backends.cuda.enable_flash_sdp($v)", "True False"
    ),
    _setting(
        "torch.backends.mha.get_fastpath_enabled()",
        "torch.backends.mha.set_fastpath_enabled($v)",
        "True False",
    ),
    _setting(
        "len(torch.get_float32_matmul_precision())",
        "torch.set_float32_matmul_precision({7: 'highest', 4: 'high'}[$v])",
        "7 4",
    ),
    _setting(
        "torch.get_default_dtype().itemsize",
        "torch.set_default_dtype({4: torch.float32, 8: torch.float64}[$v])",
        "4 8",
        ["torch.ones(1).element_size()", "torch.finfo().bits // 8"],
    ),
    _setting(
        "torch.initial_seed()",
        "torch.default_generator.manual_seed($v)",
        "0 2 3 5",
        ["torch.default_generator.initial_seed()"],
    ),
    _setting("sys.getrecursionlimit() - 1000", "sys.setrecursionlimit(1000 + $v)", "0 2 3 5"),
    _setting("decimal.getcontext().prec", values="28 2 3 5", reads=["len(str(decimal.Decimal(1) / 3))"]),
    _setting("numpy.get_printoptions()['precision']", "numpy.set_printoptions(precision=$v)", "8 2 3"),
)


@dataclass(frozen=True)
class Holder:
    """Traits that hold for a nest only if they hold all the way down:

    - `text`, `equality` and `hash`: that of the object shows its content, and nothing of its address.
    - `copy`, `json`: `copy.deepcopy` or `json.dumps` takes it.

    An object with `identity` can be a key whatever it holds. `keyed` holders need such a content, or one with
    `hash`, and `numeric` ones need a number.
    """

    build: str
    traits: frozenset
    get: str
    stores: tuple  # With none it is immutable, and a change builds it anew.
    reshapes: tuple  # Statements that add or delete something.


def _holder(build, traits, get, stores=(), reshapes=()):
    return Holder(build, frozenset(traits.split()), get, tuple(stores), tuple(reshapes))


def _object(build, traits, stores=("$p.gain = $v",)):
    if "vars" in traits.split():
        stores = (*stores, "vars($p)['gain'] = $v")
    reshapes = ("del $p.gain", "$p.extra = 2") if stores else ()
    return _holder(build, f"attribute {traits}", "$p.gain", stores, reshapes)


def _mapping(build, traits="", stores=("$p['gain'] = $v", "$p.update(gain=$v)")):
    reshapes = ("del $p['gain']", "$p['extra'] = 2", "$p['gain'] = $p.pop('gain')", "$p.clear()")
    return _holder(build, f"mapping length {traits}", "$p['gain']", stores, reshapes if stores else ())


def _sequence(build, traits="", stores=("$p[0] = $v",)):
    reshapes = ("$p.append(2)", "$p.pop()", "$p.reverse()", "$p.insert(0, 2)")
    return _holder(build, f"sequence length {traits}", "$p[0]", stores, reshapes if stores else ())


def _table(key, build="{$k: $v}"):
    build, reshapes = build.replace("$k", key), [f"del $p[{key}]"]
    return _holder(build, "values length", f"$p[{key}]", [f"$p[{key}] = $v"], reshapes)


def _members(build, traits, stores=()):
    return _holder(build, f"members keyed length {traits}", "next(iter($p))", stores)


_DATA = "text equality copy"
_CLASS = "type('Settings', (), {'gain': $v})"
HOLDERS = (
    *[_object("types.SimpleNamespace(gain=$v)", f"vars {_DATA}")] * 2,
    *[_object("Plain($v)", "vars identity copy positional")] * 2,
    *[_object("Record($v)", f"vars dataclass positional {_DATA}")] * 2,
    *[_object("holding(torch.nn.Module(), $v)", "identity copy module")] * 3,
    _object("argparse.Namespace(gain=$v)", f"vars {_DATA}"),
    _object("Valued($v)", f"vars positional {_DATA}"),
    _object("AlwaysEqual($v)", "vars identity copy positional"),
    _object("Slotted($v)", "identity copy positional"),
    _object("SlottedRecord($v)", f"dataclass positional {_DATA}"),
    _object("FrozenRecord($v)", f"dataclass positional hash {_DATA}", ["object.__setattr__($p, 'gain', $v)"]),
    _object("Pair($v, 1)", f"sequence length namedtuple positional hash json {_DATA}", ()),
    _object("WithProperty($v)", "identity copy positional", ["$p.gain = $v", "$p._gain = $v"]),
    _object("WithDescriptor($v)", "identity copy positional"),
    _object("WithCache($v)", "identity copy", ["$p.gain = $v", "$p.source = $v; vars($p).pop('gain', None)"]),
    _object("Forwarding($v)", "identity copy", ["$p.table['gain'] = $v", "$p.gain = $v"]),
    _object("Renaming($v)", "identity copy", ["$p.old_gain = $v"]),
    _object("AttributeDict(gain=$v)", "mapping length text equality", ["$p['gain'] = $v"]),
    _object(_CLASS, "identity"),
    _object(f"{_CLASS}()", "identity", ["type($p).gain = $v", "$p.gain = $v", f"$p.__class__ = {_CLASS}"]),
    _object(
        f"type('Derived', ({_CLASS},), {{}})()",
        "identity",
        ["type($p).__base__.gain = $v", "type($p).gain = $v"],
    ),
    _object("holding(types.ModuleType('settings'), $v)", "vars identity"),
    _object("holding(types.ModuleType('code.settings'), $v)", "vars identity"),
    _object("holding(lambda: None, $v)", "vars identity"),
    _object("holding(threading.local(), $v)", "vars identity"),
    _object("holding(torch.zeros(1), $v)", "vars identity"),
    _object("holding(Text('name'), $v)", "vars"),
    _object("holding(Items(), $v)", "vars"),
    _object("holding(ValueError(), $v)", "vars identity"),
    _object("weakref.proxy(kept(Plain($v)))", ""),
    *[_mapping("{'gain': $v, 'other': 1}", f"json {_DATA}")] * 3,
    _mapping("collections.OrderedDict(gain=$v, other=1)", f"json {_DATA}"),
    _mapping("collections.defaultdict(int, gain=$v)", f"json {_DATA}"),
    _mapping("collections.UserDict(gain=$v)", _DATA),
    _mapping("collections.ChainMap({}, {'gain': $v})", _DATA, ["$p['gain'] = $v", "$p.maps[1]['gain'] = $v"]),
    _mapping("types.MappingProxyType({'gain': $v})", "text equality", ()),
    _holder(
        "collections.defaultdict(enclosing($v))",
        "",
        "$p.copy()['gain']",
        ["$p.default_factory = enclosing($v)"],
    ),
    *[_sequence("[$v, 1]", f"json {_DATA}")] * 2,
    _sequence("($v, 1)", f"hash json {_DATA}", ()),
    _sequence("Items([$v])", f"json {_DATA}"),
    _sequence("collections.deque([$v], 2)", _DATA, ["$p[0] = $v", "$p.appendleft($v)"]),
    _sequence("array.array('d', [$v, 1])", f"numeric {_DATA}"),
    _sequence("[$v, *range(1100)]", "numeric equality"),
    _holder("numpy.array([$v, 1])", "numeric length text copy", "$p.item(0)", ["$p[0] = $v"]),
    _holder("Indexed($v)", "identity length copy", "$p[0]", ["$p.gain = $v"], ["$p.extra = 2"]),
    *map(_table, ["token", "key_tensor", "key_module", "id(token)", "Plain", "Level.LOW", "(1, 'a')"]),
    _table("key_module", "weakref.WeakKeyDictionary({$k: $v})"),
    *[_members("{$v}", _DATA, ["$p.clear(); $p.add($v)"])] * 2,
    *[_members("{$v: 1}", _DATA, ["$p.clear(); $p[$v] = 1"])] * 2,
    _members("frozenset([$v])", f"hash {_DATA}"),
    _members("{$v: 1}.keys()", "text equality"),
    _holder("{$v, *range(50, 1150)}", "numeric length", "min($p)", ["$p.discard(min($p)); $p.add($v)"]),
    _holder("enum.Enum('Choice', {'A': [$v]}).A", "identity text", "$p.value[0]", ["$p.value[0] = $v"]),
    _holder("slice($v)", _DATA, "$p.stop"),
    _holder("context_variable($v)", "identity", "$p.get()", ["$p.set($v)"]),
    _holder("weakref.ref(kept(Plain($v)))", "identity", "$p().gain", ["$p().gain = $v"]),
    _holder("enclosing($v)", "call identity", "$p()", ["$p.__closure__[0].cell_contents = $v"]),
    _holder("(lambda gain=$v: gain)", "call identity", "$p()", ["$p.__defaults__ = ($v,)"]),
    _holder("functools.partial(gain_of, gain=$v)", "call identity", "$p()", ["$p.keywords['gain'] = $v"]),
    _holder(
        "functools.partial(getattr, Plain($v), 'gain')", "call identity", "$p()", ["$p.args[0].gain = $v"]
    ),
    _holder("Getter($v)", "call identity copy", "$p()", ["$p.gain = $v"]),
    _holder("Getter($v).__call__", "call identity", "$p()", ["$p.__self__.gain = $v"]),
    _holder("{'gain': $v}.get", "identity", "$p('gain')", ["$p.__self__['gain'] = $v"]),
)

# By the traits that they need. `copy` is of the whole nest, and the others are of its outermost holder.
READS = {
    "attribute": _lines("""
        getattr($p, 'niag'[::-1])
        getattr($p, 'gain', 3)
        ($p.gain if hasattr($p, 'gain') else 3)
        operator.attrgetter('GAIN'.lower())($p)
        next(map(getattr, [$p], ['GAIN'.lower()]))
        functools.reduce(getattr, 'GAIN'.lower().split('.'), $p)
        functools.partial(getattr, $p)('GAIN'.lower())
        match_keyword($p)
        """),
    "attribute copy": ("copy.copy($p).gain", "copy.deepcopy($p).gain"),
    "positional": ("match_position($p, type($p))",),
    "vars": _lines("""
        vars($p)['GAIN'.lower()]
        $p.__dict__['GAIN'.lower()]
        gain_of(**vars($p))
        gain_of(**$p.__dict__)
        dict(vars($p)).get('gain', 3)
        [value for name, value in vars($p).items() if name.startswith('ga')][0]
        next(map(vars, [$p]))['GAIN'.lower()]
        inspect.getattr_static($p, 'GAIN'.lower())
        """),
    "dataclass": ("dataclasses.replace($p, other=2).gain", "getattr($p, dataclasses.fields($p)[0].name)"),
    "dataclass numbers": ("gain_of(**dataclasses.asdict($p))", "dataclasses.astuple($p)[0]"),
    "namedtuple": ("$p._asdict()['gain']", "$p._replace(other=2)[0]"),
    "mapping": _lines("""
        $p.get('gain', 3)
        gain_of(**$p)
        {**$p}['gain']
        dict($p)['gain']
        operator.itemgetter('gain')($p)
        operator.methodcaller('get', 'gain', 3)($p)
        next(iter($p.values()))
        sorted($p.items())[0][1]
        [*map($p.get, ['gain'])][0]
        match_mapping($p)
        """),
    "mapping copy": ("$p.copy()['gain']", "copy.deepcopy($p)['gain']"),
    "values": ("next(iter($p.values()))", "[*$p.items()][0][1]", "[$p[key] for key in $p][0]"),
    "sequence": _lines("""
        $p[-len($p)]
        first_of(*$p)
        next(iter($p))
        [*reversed($p)][-1]
        [item for item in $p][0]
        next(zip($p, 'a'))[0]
        dict(enumerate($p))[0]
        next(itertools.chain($p, [3]))
        sorted($p, key=lambda item: 0)[0]
        operator.itemgetter(0)($p)
        match_sequence($p)
        """),
    "sequence numbers": ("max($p)", "sum($p)", "sorted($p)[-1]", "heapq.nlargest(1, $p)[0]"),
    "members": ("first_of(*$p)", "list($p)[0]", "min($p)", "set($p).pop()", "[member for member in $p][0]"),
    "call": ("operator.methodcaller('__call__')($p)", "functools.partial($p)()", "next(iter($p, Ellipsis))"),
}

# `$n_first` equals the object as it was at first. `$n_pool` has the objects that take each other's place.
SUMMARIES = {
    "": ("digest(type($p).__name__)", "by_type($p)", "2 + isinstance($p, (int, dict, Plain))"),
    "text": _lines("""
        digest(repr($p))
        digest(str($p))
        digest(f"{$p}")
        digest(f"{[$p]!r:>9}")
        digest('%s' % ($p,))
        digest('{}'.format($p))
        digest(''.join(map(str, [$p])))
        """),
    "attribute text": ("digest('{0.gain}'.format($p))", "digest('{a.gain!r}'.format_map({'a': $p}))"),
    "attribute numbers": ("digest('{0.gain}'.format($p))", "digest('%(gain)s' % {'gain': $p.gain})"),
    "mapping text": ("digest('%(gain)s' % $p)", "digest('{gain}'.format_map($p))"),
    "json": ("digest(json.dumps($p))",),
    "equality": _lines("""
        2 + ($p == $n_first)
        2 + ($n_first != $p)
        2 + ($p in [$n_first])
        2 + ([$p] == [$n_first])
        2 + [$n_first].count($p)
        2 + operator.eq($p, $n_first)
        """),
    "hash": ("hash($p) % 23", "{$n_first: 5}.get($p, 2)", "2 + ($p in {$n_first})", "len({$p, $n_first})"),
    "length": ("len($p)", "2 + bool($p)", "sum(1 for _ in $p)"),
    "mapping": ("2 + ('gain' in $p)", "2 + ('extra' in $p.keys())", "digest(' '.join($p)[:3])"),
    "members numbers": ("2 + (3 in $p)", "len({2, 3, 4, 5}.intersection($p))"),
    "attribute": ("2 + hasattr($p, 'extra')", "getattr($p, 'EXTRA'.lower(), 5)", "2 + ('extra' in dir($p))"),
    "vars": ("len(vars($p))",),
    "module": ("len(list($p.modules())) + len(list($p.parameters()))",),
    "tensor": ("len($p)", "$p.numel() + $p.requires_grad", "$p.element_size()"),
    "object": _lines("""
        2 + ($p is $n_pool[0])
        2 + (id($p) == id($n_pool[1]))
        2 + operator.is_($p, $n_pool[1])
        2 + any(item is $p for item in $n_pool[1:])
        $n_by_id.get(id($p), 9)
        """),
    "object identity": _lines("""
        $n_by_key.get($p, 9)
        attempt(lambda: $n_by_key[$p])
        2 + ($p in $n_chosen)
        len($n_chosen | {$p})
        $n_cached($p)
        """),
}

# What the summaries name, and the statement that makes each.
TABLES = {
    "$n_by_id": "$n_by_id = {id(item): 2 + n for n, item in enumerate($n_pool)}",
    "$n_by_key": "$n_by_key = {item: 2 + n for n, item in enumerate($n_pool)}",
    "$n_chosen": "$n_chosen = {$n_pool[1]}",
    "$n_cached": "$n_cached = functools.cache(lambda key: 2 + sum(item is key for item in $n_pool[1:]))",
}
