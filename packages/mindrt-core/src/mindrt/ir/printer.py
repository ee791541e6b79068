"""Graphs as text."""

from textwrap import indent

from mindrt.ir.graph import Graph, Value


def printable(text: str) -> str:
    """`text` with control characters escaped, so that a name from a model cannot drive a terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def format_graph(graph: Graph) -> str:
    numbers: dict[Value, int] = {}

    def declare(value: Value) -> str:
        numbers[value] = len(numbers)
        return f"%{numbers[value]}: {value.known_type or 'any'}"

    def use(value: Value) -> str:
        if value in numbers:
            return f"%{numbers[value]}"
        return f"constant {value.known_type}" if value.scalar is None else repr(value.scalar)

    lines = [printable(f"graph({', '.join(map(declare, graph.inputs))}):")]
    for node in graph.nodes:
        settings = [f"{name}={value}" for name, value in node.attributes.items() if name not in node.bodies]
        call = f"{node.operator.name}({', '.join([*map(use, node.inputs), *settings])})"
        lines.append(printable(f"  {', '.join(map(declare, node.outputs)) or '_'} = {call}"))
        lines.extend(indent(f"{name} = {format_graph(body)}", "    ") for name, body in node.bodies.items())
    lines.append(f"  return {', '.join(map(use, graph.outputs))}")
    return "\n".join(lines)
