"""A random program: a function of a tensor and some variables, and a sequence of calls and changes."""

import re
from dataclasses import dataclass, replace
from random import Random

from fuzz_python import arithmetic
from fuzz_python.arithmetic import Expression, Number
from fuzz_python.definitions import definitions_for
from fuzz_python.variables import Change, fill, plain_number, random_variable

ROWS = [2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 16, 17, 22, 30]
SIZE = Number("n", "i", (0, 1, *ROWS))
READS_OF_THE_SIZE = ["x.shape[0]"] * 6 + ["x.size(0)", "len(x)", "x.numel() // 2", "x.shape[:1].numel()"]
READS_OF_THE_SIZE += ["x[1:].shape[0]", "digest(str(x.shape))", "hash(x.shape) % 23"]
HIDDEN = ["x", "x", "x * weight", "(x * weight).tanh()"]
USES_OF_CONTENT = {
    "tensor": ["h * $p", "h + $p.sum()", "(h * 2, $p)", "h * $p.detach().add_(1)", "(h * $p).sum(0)"],
    "function": ["$p(h)", "$p($p(h))"],
}
MODULE_NAMES = ["__main__"] * 5 + ["model", "code.model", "wave", "torch_utils", "numpy_helpers"]
CALLS = {
    "plain": "f($v)",
    "no_grad": "torch.no_grad()(lambda: f($v))()",
    "inference_mode": "torch.inference_mode()(lambda: f($v))()",
    "training": "train(f, $v)",
}
WRAPPINGS = {
    "function": ["f = compile(plain)"],
    "method": ["class Owner:", "    run = plain", "owner = Owner()", "f = compile(owner.run)"],
    "module": [
        "class Owner(torch.nn.Module):",
        "    forward = plain",
        "owner = Owner()",
        "f = compile(owner)",
    ],
}


@dataclass(frozen=True)
class Call:
    rows: int
    start: int  # It varies the tensor's values.


def _without(items, n):
    return items[:n] + items[n + 1 :]


def _with(items, n, item):
    return (*items[:n], item, *items[n + 1 :])


def _indented(lines):
    return [f"    {line}" for line in lines]


@dataclass(frozen=True)
class Program:
    variables: tuple
    uses: tuple
    steps: tuple  # Calls, and the changes between them.
    before: tuple = ()  # The changes that the function makes itself, before it reads its variables.
    after: tuple = ()
    mode: str = "plain"
    wrapping: str = "function"
    size: str = READS_OF_THE_SIZE[0]
    hidden: str = "x"
    module_name: str = "__main__"

    def _in(self, *scopes):
        return [variable for variable in self.variables if variable.root.scope in scopes]

    def _statement(self, change, is_inside=False):
        (variable,) = (variable for variable in self.variables if variable.name == change.name)
        return variable.statement(change, is_inside)

    def _function(self):
        parameters = ["self"] * (self.wrapping != "function") + ["x"] + [v.name for v in self._in("argument")]
        keywords = [v.name for v in self._in("keyword")] + [f"{v.name}=None" for v in self._in("default")]
        parameters += ["*"] * bool(keywords) + keywords + ["**others"] * bool(self._in("other keyword"))
        body = [self._statement(change, True) for change in self.before]
        body += [f"{variable.name}_read = {variable.read()}" for variable in self.variables]
        body += [self._statement(change, True) for change in self.after]
        body += [f"h = {self.hidden}", f"return [{', '.join(self._results())}]"]
        if any(re.search(r"\bn\b", line) for line in body):
            body.insert(0, f"n = {self.size}")
        changed = {change.name for change in self.before + self.after}
        body[:0] = [f"{v.root.scope} {v.name}" for v in self._in("global", "nonlocal") if v.name in changed]
        lines = [f"def plain({', '.join(parameters)}):", *_indented(body)]
        if cells := [variable.name for variable in self._in("nonlocal")]:
            returned = ", ".join(f"(lambda: {name}).__closure__[0]" for name in cells)
            lines = ["def make():", *_indented([" = ".join([*cells, "None"]), *lines])]
            lines += [
                f"    return plain, {returned}",
                f"plain, {', '.join(f'{c}_cell' for c in cells)} = make()",
            ]
        return lines

    def _results(self):
        return [f"*{use}" if use.form.startswith("(h * 2, ") else str(use) for use in self.uses]

    def setup(self):
        """It needs `compile`, and what `definitions_for` gives it."""
        lines = [f"__name__ = {self.module_name!r}"] * (self.module_name != "__main__")
        lines += self._function() + WRAPPINGS[self.wrapping]
        for variable in self.variables:
            lines += [
                *variable.preparation(),
                fill(variable.root.store, n=variable.name, v=variable.initial()),
            ]
        return "\n".join(lines)

    def source_of(self, step):
        """An expression for a call, and a statement for a change."""
        if isinstance(step, Change):
            return self._statement(step)
        arguments = [f"data({step.rows}, {step.start}{', True' * (self.mode == 'training')})"]
        arguments += [variable.name for variable in self._in("argument")]
        arguments += [f"{v.name}={v.name}" for v in self._in("keyword", "other keyword")]
        return fill(CALLS[self.mode], v=", ".join(arguments))

    def state(self):
        """Expressions for all that a call may change."""
        state = [fill(variable.root.get, n=variable.name) for variable in self.variables]
        return (
            state
            + [f"{v.name}_pool" for v in self.variables if v.has_pool]
            + ["weight"] * (self.hidden != "x")
        )

    def cleanup(self):
        return "\n".join(fill(variable.root.restore, n=variable.name) for variable in self.variables)

    def script(self, failing_steps=()):
        """A program that stands alone, and prints what is compared."""
        lines = [self.setup()]
        for n, step in enumerate(self.steps):
            source = self.source_of(step)
            if isinstance(step, Call):
                lines.append(f"show(lambda: {source})" if n in failing_steps else f"print({source})")
            else:
                lines.append(f"try: {source}\nexcept Exception: pass" if n in failing_steps else source)
        lines += [f"print({', '.join(self.state())})"] * bool(self.state())
        heading = "from fatwood import compile  # For eager: compile = lambda function: function"
        return "\n".join([heading, *definitions_for("\n".join(lines)), *lines])

    def numbers(self):
        changes = [step for step in self.steps if isinstance(step, Change)]
        return [SIZE] + [
            variable.number(
                [variable.first, variable.second, *(c.value for c in changes if c.name == variable.name)]
            )
            for variable in self.variables
            if variable.type
        ]

    def _without_variable(self, name):
        def others(steps):
            return tuple(step for step in steps if getattr(step, "name", None) != name)

        parts = {part: others(getattr(self, part)) for part in ("variables", "steps", "before", "after")}
        return replace(self, **parts)

    def smaller(self):
        """Programs with one thing less, the largest things first."""
        for n in range(len(self.uses) if len(self.uses) > 1 else 0):
            yield replace(self, uses=_without(self.uses, n))
        for variable in self.variables:
            if not any(variable.name in str(use) for use in self.uses):
                yield self._without_variable(variable.name)
        for part in ("before", "after", "mode", "size", "hidden", "module_name", "wrapping"):
            if getattr(self, part) != getattr(Program, part) and (part != "wrapping" or not self._in("self")):
                yield replace(self, **{part: getattr(Program, part)})
        for n, variable in enumerate(self.variables):
            yield from (replace(self, variables=_with(self.variables, n, v)) for v in variable.smaller())
        for n in reversed(range(len(self.steps))):
            yield replace(self, steps=_without(self.steps, n))
        for n, use in enumerate(self.uses):
            safe = (simpler for simpler in use.smaller() if arithmetic.is_safe(simpler, self.numbers()))
            yield from (replace(self, uses=_with(self.uses, n, simpler)) for simpler in safe)

    def subject(self):
        """What it takes to fail, once it is shrunk."""
        if self.before or self.after:
            return "a change made by the function"
        if not all(variable.is_plain for variable in self.variables) or self.module_name != "__main__":
            return "state"
        has_gradients = self.mode == "training" or (self.mode == "plain" and self.hidden != "x")
        return "a size or a number, in training" if has_gradients else "a size or a number"


def _random_steps(random, variables, *, has_sizes, is_arithmetic):
    """A test of state often repeats a call. One of arithmetic makes more calls, which symbols make cheap."""
    steps, rows = [], random.choice(ROWS) if has_sizes else 3
    histories = {variable.name: [variable.first] for variable in variables}
    for start in range(random.randint(10, 14) if is_arithmetic else random.randint(6, 9)):
        if start and random.random() < (0.95 if is_arithmetic else 0.5 if start == 1 else 0.75):
            for variable in variables:
                if random.random() < (0.6 if has_sizes or len(variables) > 1 else 1):
                    steps.append(variable.random_change(random, histories[variable.name]))
                    histories[variable.name].append(steps[-1].value)
            if has_sizes:
                rows = random.choice(ROWS if start < 3 or random.random() < 0.88 else [0, 1])
        steps.append(Call(rows, start))
    return tuple(steps)


def _own_changes(random, variable):
    """Those that the function makes before it reads the variable, and after."""
    change = variable.random_change(random, [variable.first])
    if not variable.root.values and random.random() < 0.6:
        computed = {"int": "n", "float": "n / 4", "tensor": "x.detach().sum(0)"}.get(variable.content)
        change = random.choice(
            [replace(change, how="count"), replace(change, value=computed or change.value)]
        )
    undo = replace(change, how="store", value=variable.first)
    return random.choice([((change,), ()), ((), (change,)), ((change,), (undo,))])


def _random_wrapping(random, variables):
    scopes = {variable.root.scope for variable in variables}
    wrappings = ["function"] * 4 * ("self" not in scopes) + ["method"] * ("wrapper" not in scopes)
    return random.choice([*wrappings, "module"])


def random_program(seed):
    random = Random(seed)
    (focus,) = random.choices(["state", "number", "size", "all"], [9, 4, 4, 3])
    if focus in ("state", "all"):
        variables = [random_variable(random, f"v{n}") for n in range(random.choice([1, 1, 1, 2]))]
        if len(variables) > 1 and variables[0].root.values and variables[0].root is variables[1].root:
            variables.pop()
    else:
        count = random.choice([1, 1, 2] if focus == "number" else [0, 0, 0, 1])
        variables = [plain_number(random, f"v{n}") for n in range(count)]
    has_sizes = focus == "size" or (focus == "all" and random.random() < 0.5)
    changes_itself = variables and random.random() < (0.2 if focus in ("state", "all") else 0)
    program = Program(
        tuple(variables),
        (),
        _random_steps(random, variables, has_sizes=has_sizes, is_arithmetic=focus in ("number", "size")),
        *(_own_changes(random, variables[0]) if changes_itself else ()),
        mode=random.choices(list(CALLS), [3, 2, 1, 6 if focus == "size" else 2])[0],
        wrapping=_random_wrapping(random, variables),
        size=random.choice(READS_OF_THE_SIZE),
        hidden=random.choice(HIDDEN),
        module_name=random.choice(MODULE_NAMES),
    )
    numbers = program.numbers()[not has_sizes :]
    depths = [0, 0, 0, 1] if focus == "state" else [1, 1, 2, 2, 3]
    uses = [arithmetic.random_use(random, number, numbers, random.choice(depths)) for number in numbers]
    uses += [
        Expression(fill(random.choice(USES_OF_CONTENT[variable.content]), p=f"{variable.name}_read"))
        for variable in variables
        if not variable.type
    ]
    return replace(program, uses=tuple(uses))
