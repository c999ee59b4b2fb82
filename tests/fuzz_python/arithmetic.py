"""What is done with a size or a number: a typed grammar of expressions, and their uses on a tensor.

In the text, `$i`, `$f`, `$b` and `$t` are holes for an int, a float, a bool and a string. An expression grows
outward from a variable, and its other holes take constants or variables.
"""

import itertools
import math
import re
from dataclasses import dataclass, replace

HOLE = re.compile(r"\$([ifbt])")
LARGEST_SIZE = 100

CONSTANTS = {
    "i": "2 2 3 3 4 5 8 8 1 0 (-1) (-3)".split(),
    "f": "0.1 0.3 0.07 0.5 0.5 0.75 1.5 2.0 2.5 100.0 (-0.5) 0.0 math.inf".split(),
    "b": ["True", "False"],
    "t": ["'4'", "'0.5'"],
}


def _forms(text):
    return [form.strip() for line in text.strip().splitlines() for form in line.split(";")]


_ROUNDINGS = _forms("math.ceil($f); math.floor($f); round($f); int($f); math.trunc($f)")
OPERATIONS = {
    "i": _ROUNDINGS * 3
    + _forms("""
        ($i + $i); ($i - $i); ($i * $i); ($i // $i); ($i % $i); ($i + $i); ($i // $i); ($i % $i)
        (-$i); abs($i); ($i ** 2); (2 ** ($i % 5)); pow($i, 2, 7); divmod($i, $i)[0]; divmod($i, $i)[1]
        (-(-$i // $i)); min($i, $i); max($i, $i); sorted([$i, $i, 4])[1]; sum([$i, $i]); round($i, -1)
        ($i & $i); ($i | $i); ($i ^ $i); ($i >> 1); ($i << 2); (~$i); ($i).bit_length(); ($i).real
        math.gcd($i, $i); math.isqrt(abs($i)); math.prod([$i, $i]); int($i); operator.index($i)
        math.ceil($i / $i); int($i * $f); round($i / $i); math.ceil($i * $f); math.floor($i * $f)
        ($i or $i); ($i if $b else $i); ($b + $i); int($b); len($t); digest($t)
        {'4': 5, '9': 1, '1.5': 0, '10': 2}.get($t, 3); $t.count('1')
        (hash($i) % 7); {2: 5, 4: 1, 7: 0}.get($i, 3); (3, 1, 4)[$i % 3]; len(range(0, $i % 50, 3))
        match_number($i); match_number($f); by_type($i); by_type($f); attempt(lambda: $i // $i)
        attempt(lambda: int($f)); ($f).as_integer_ratio()[1].bit_length(); math.frexp($f)[1]
        """),
    "f": _forms("""
        ($i / $i); ($i * $f); float($i); ($i / $i); ($i * $f); ($i / $f); ($i + $f); ($i // $f); ($i % $f)
        ($f + $f); ($f - $f); ($f * $f); ($f / $f); ($f // $f); ($f % $f); ($f * $f); ($f / $f)
        (-$f); abs($f); ($f ** 2); (abs($f) ** 0.5); (abs($i) ** -0.5); ($i ** -1); (0.9 ** $i); float($f)
        divmod($f, $f)[0]; divmod($f, $f)[1]; min($f, $f); max($f, $f); max($i, $f); round($f, 1)
        math.sqrt($i); math.sqrt($f); math.log2($i); math.log($f); math.exp(-abs($f)); math.cos($f)
        math.copysign($f, $f); math.fmod($f, $f); math.atan2($f, $f); math.pow($f, 2); sum([$f, $f, 0.1])
        ($f or $f); ($f if $b else $f); ($b * $f); attempt(lambda: $f / $f)
        """),
    "b": _forms("""
        ($i < $i); ($i >= $i); ($i == $i); ($i != $i); ($i % $i == 0); (2 < $i <= 8); bool($i); (not $i)
        ($f < $f); ($f >= $f); ($f == $f); ($f != $f); ($i > $f); ($i == $f); bool($f); ($f < math.inf)
        math.isnan($f); math.isinf($f); math.isfinite($f); math.isclose($f, $f); float($f).is_integer()
        ($i in (2, 5, 8)); ($i in {3, 4, 9}); ($i in range(3, 9)); ($f in {0.5, 2.0}); ($i and $i % $i == 0)
        isinstance($i, int); isinstance($f, float); isinstance($i, float); (type($i) is int)
        (type($f) is float); (type($b) is bool); ($b is True); hasattr($i, 'bit_length'); torch.is_tensor($f)
        (not $b); ($b and $b); ($b or $b); ($b ^ $b); ($t == $t); ('1' in $t); $t.isdigit()
        ($t in {'3', '7', '8', '0.5', '2.0'}); $t.endswith(('0', '5')); (len($t) > 3)
        (type($i) is int and $i > 6); ($f == math.inf); ($f > -math.inf); ($f == 0); ($i <= 0)
        """),
    "t": _forms("""
        str($i); repr($i); f"{$i}"; f"{$i:03}"; ('%d' % $i); ('%s' % $i); '{}'.format($i); str([$i]); hex($i)
        str($f); repr($f); f"{$f:.2f}"; ('%g' % $f); format($f, 'e'); json.dumps($f); str($b)
        type($i).__name__; type($f).__name__; ('ab' * ($i % 4))
        """),
}

# Each makes a result of `h`, a tensor of `len(x)` rows of two positive numbers.
USES_AS_A_SIZE = _forms("""
    h[:$i]; h[$i:]; h[-$i:]; h[:$i].exp(); h[:$i].sum(0); h[1:$i].square(); h[::$i] * 2; h[$i] * 2
    torch.nn.functional.pad(h, (0, 0, 0, $i)).tanh(); torch.nn.functional.pad(h, ($i, 1)); h.repeat($i, 1)
    torch.nn.functional.pad(h, (0, 0, 0, $i - len(x))).exp(); h.repeat_interleave($i, 0); h.roll($i, 0)
    h.sum(0).expand($i, 2) * 2; h.sum() * torch.ones($i); h.sum() * torch.arange($i); h.narrow(0, 0, $i) * 2
    torch.cat([h, h.new_zeros($i, 2)]); h.split($i)[0] * 2; h.flatten().topk($i)[0]; h.tril($i)
    """)
USES_AS_A_COUNT = _forms("""
    functools.reduce(lambda y, _: y * 1.5, range($i % 4), h); sum(h * k for k in range($i % 4))
    torch.stack([h] * (1 + $i % 3)); h.chunk(1 + $i % 3)[-1] * 2; h.sum($i % 2)
    """)
USES_AS_A_VALUE = _forms("""
    h * $i; h * $f; h * $i; h * $f; h + $i; $f - h; h / $f; h / $i; 1 / (h * $f); h.clamp(max=$f)
    torch.add(h, h, alpha=$f); h * torch.tensor($f); torch.full_like(h, $f); (x > $f) * h; h * $b
    torch.arange(3) * $i; torch.arange(3) * $f; torch.nn.functional.leaky_relu(-h, $f)
    h.exp() if $b else h * 3; h + 1 if $b else h[1:]; (h * 2, $i); (h * 2, $f); (h * 2, $b); (h * 2, $t)
    """)


@dataclass(frozen=True)
class Expression:
    form: str
    parts: tuple = ()

    def __str__(self):
        parts = iter(self.parts)
        return HOLE.sub(lambda _: str(next(parts)), self.form)

    def smaller(self):
        """The same form, with something less in a hole."""
        for n, part in enumerate(self.parts):
            for simpler in (*part.parts, *part.smaller()):
                yield replace(self, parts=(*self.parts[:n], simpler, *self.parts[n + 1 :]))


@dataclass(frozen=True)
class Number:
    """A variable of the function. `samples` span the values that it may have."""

    name: str
    type: str
    samples: tuple


def _around(random, form, inner, type, numbers):
    """The form, with `inner` in one of its holes of that type."""
    holes = HOLE.findall(form)
    fitting = [n for n, hole in enumerate(holes) if hole == type]
    chosen = fitting[0] if random.random() < 0.5 else random.choice(fitting)

    def filling(hole):
        names = [number.name for number in numbers if number.type == hole]
        return Expression(random.choice(names if names and random.random() < 0.25 else CONSTANTS[hole]))

    return Expression(form, tuple(inner if n == chosen else filling(hole) for n, hole in enumerate(holes)))


def _ways(type, results):
    return [(form, result) for result in results for form in OPERATIONS[result] if f"${type}" in form]


def _grown(random, number, numbers, wanted, steps):
    expression, type = Expression(number.name), number.type
    while steps > 0 or type != wanted:
        ways = (steps <= 1 and _ways(type, wanted)) or _ways(type, "iffbt" if steps > 1 else "ib")
        form, result = random.choice(ways)
        if form.startswith('f"') and 'f"' in str(expression):  # They nest only from Python 3.12 on.
            continue
        expression, type, steps = _around(random, form, expression, type, numbers), result, steps - 1
    return expression


def _is_small(size, numbers):
    """Whether it is safe as the size of a tensor. To raise is safe."""
    numbers = [number for number in numbers if re.search(rf"\b{number.name}\b", str(size))]
    function = eval(f"lambda {', '.join(number.name for number in numbers)}: {size}", {"math": math})
    for values in itertools.product(*(number.samples for number in numbers)):
        try:
            if abs(function(*values)) > LARGEST_SIZE:
                return False
        except NameError:
            return False
        except (ArithmeticError, AttributeError, TypeError, ValueError):
            continue
    return True


def random_use(random, number, numbers, steps):
    """A result that depends on the number, through about so many operations."""
    (uses,) = random.choices(
        [USES_AS_A_SIZE, USES_AS_A_COUNT, USES_AS_A_VALUE], [4, 1, 6] if steps else [1, 0, 5]
    )
    form = random.choice([use for use in uses if steps or f"${number.type}" in use] or uses)
    (wanted,) = HOLE.findall(form)
    operand = _grown(random, number, numbers, wanted, steps)
    if uses is USES_AS_A_SIZE and not _is_small(operand, numbers):
        operand = Expression(random.choice(["($i % 7)", "min($i, 40)"]), (operand,))
    return Expression(form, (operand,))


def is_safe(use, numbers):
    """Whether it makes no large tensor, as it might once a part is taken out."""
    (size,) = use.parts or [None]
    is_bounded = use.form not in USES_AS_A_SIZE or size.form in ("($i % 7)", "min($i, 40)")
    return is_bounded or _is_small(size, numbers)
