"""Prints a Rust program that compiles only while every public path and signature of `bittile` is as it is now.

scripts/with-llvm.sh scripts/api-docs.sh . target/api
python3 tests/release/write_interface.py target/api > tests/release/interface.rs
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Json = dict[str, Any]
Key = tuple[str, ...]

HEADER = """//! Every public path and signature of the release, as a program that must go on compiling. None of it runs.
//! `write_interface.py` wrote it from the release's source. Never edit it.
#![allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks)]

macro_rules! implements {
    ($type:ty: $($bounds:tt)*) => {
        const _: () = {
            const fn need<This: ?Sized + $($bounds)*>() {}
            need::<$type>();
        };
    };
}
"""
# The crates that programs use. `bittile` re-exports all of the formats, the kernels and the runtime.
ROOTS = ("bittile", "bittile_sim")
UNNAMEABLE_TRAITS = {"StructuralPartialEq", "Freeze", "UnsafeUnpin", "TrivialClone"}
MARKERS = {"std::marker::Send", "std::marker::Sync", "std::marker::Sized"}
# These follow from private fields, and programs do not rely on them.
INCIDENTAL_TRAITS = {"UnwindSafe", "RefUnwindSafe"}


class PrivateError(Exception):
    """A signature names an item that a user's program cannot."""


class Crate:
    def __init__(self, path: Path) -> None:
        self.document = json.loads(path.read_text())

    def item(self, number: int) -> Json | None:
        item: Json | None = self.document["index"].get(str(number))
        return item

    def key(self, number: int) -> Key:
        """What identifies an item in every crate: its kind and the path of its definition."""
        summary = self.document["paths"][str(number)]
        return (summary["kind"], *summary["path"])

    def visible(self, numbers: list[int]) -> list[Json]:
        return [item for item in map(self.item, numbers) if item and "doc(hidden)" not in str(item["attrs"])]


def kind_of(item: Json) -> tuple[str, Any]:
    ((kind, inner),) = item["inner"].items()
    return kind, inner


class Interface:
    """The items that can be reached from the roots, through re-exports of any depth."""

    def __init__(self, folder: Path) -> None:
        crates = {path.stem: Crate(path) for path in folder.glob("*.json")}
        self.definitions = {
            crate.key(int(number)): (crate, item)
            for crate in crates.values()
            for number, item in crate.document["index"].items()
            if number in crate.document["paths"] and item["crate_id"] == 0
        }
        self.paths: dict[Key, list[str]] = {}
        for root in ROOTS:
            for path, key in self.members(("module", root), root):
                self.paths.setdefault(key, []).append(path)
        for paths in self.paths.values():
            paths.sort(key=lambda path: ("prelude" in path, len(path), path))

    def members(self, module: Key, prefix: str) -> Iterator[tuple[str, Key]]:
        crate, definition = self.definitions[module]
        for item in crate.visible(definition["inner"]["module"]["items"]):
            kind, inner = kind_of(item)
            if item["visibility"] != "public":
                continue
            key = crate.key(inner["id"] if kind == "use" else item["id"])
            if key in self.definitions and "doc(hidden)" in str(self.definitions[key][1]["attrs"]):
                continue
            if kind == "use" and inner["is_glob"]:
                yield from self.members(key, prefix)
                continue
            path = f"{prefix}::{inner['name'] if kind == 'use' else item['name']}"
            yield path, key
            if key[0] == "module":
                yield from self.members(key, path)

    def name(self, key: Key) -> str:
        if key in self.paths:
            return self.paths[key][0]
        _, crate, *modules, name = key
        if crate.startswith("bittile"):
            raise PrivateError(name)
        if crate in ("core", "alloc", "std"):
            return f"std::{modules[0]}::{name}"
        return f"{crate.removesuffix('_core').removesuffix('_builder')}::{name}"


class Speller:
    """Spells rustdoc's types as Rust."""

    def __init__(self, interface: Interface, crate: Crate, this: str = "Self") -> None:
        self.interface, self.crate, self.this = interface, crate, this
        self.elided = "'_"

    def lifetime(self, name: str | None) -> str:
        return self.elided if name in (None, "'_") else str(name)

    def path(self, path: Json, *constraints: str) -> str:
        name, arguments = self.interface.name(self.crate.key(path["id"])), path["args"] or {}
        if call := arguments.get("parenthesized"):
            return f"{name}({self.types(call['inputs'])}){self.returns(call['output'])}"
        angled = arguments.get("angle_bracketed", {"args": [], "constraints": []})
        listed = [*map(self.argument, angled["args"]), *map(self.constraint, angled["constraints"]), *constraints]
        return name + angle(listed)

    def argument(self, argument: Json) -> str:
        if "lifetime" in argument:
            return self.lifetime(argument["lifetime"])
        return self.type(argument["type"]) if "type" in argument else str(argument["const"]["expr"])

    def constraint(self, constraint: Json) -> str:
        name, binding = constraint["name"], constraint["binding"]
        if "equality" in binding:
            return f"{name} = {self.type(binding['equality']['type'])}"
        return f"{name}: {self.bounds(binding['constraint'])}"

    def types(self, types: list[Json]) -> str:
        return ", ".join(map(self.type, types))

    def returns(self, output: Json | None) -> str:
        return f" -> {self.type(output)}" if output else ""

    def type(self, described: Json) -> str:
        ((kind, inner),) = described.items()
        match kind:
            case "resolved_path":
                return self.path(inner)
            case "generic" | "primitive":
                return str({"Self": self.this, "never": "!"}.get(inner, inner))
            case "tuple":
                return f"({self.types(inner)}{',' * (len(inner) == 1)})"
            case "slice":
                return f"[{self.type(inner)}]"
            case "array":
                return f"[{self.type(inner['type'])}; {inner['len']}]"
            case "borrowed_ref":
                lifetime = self.lifetime(inner["lifetime"]).replace("'_", "")
                target = self.type(inner["type"])
                return f"&{lifetime} {'mut ' * inner['is_mutable']}{f'({target})' if ' + ' in target else target}"
            case "raw_pointer":
                return f"*{'mut' if inner['is_mutable'] else 'const'} {self.type(inner['type'])}"
            case "impl_trait":
                return f"impl {self.bounds(inner)}"
            case "dyn_trait":
                traits = [self.path(bound["trait"]) for bound in inner["traits"]]
                outlives = inner["lifetime"] and self.lifetime(inner["lifetime"])
                return f"dyn {' + '.join(filter(None, [*traits, outlives]))}"
            case "function_pointer":
                return (
                    f"fn({self.types([ty for _, ty in inner['sig']['inputs']])}){self.returns(inner['sig']['output'])}"
                )
            case "qualified_path":
                owner = self.type(inner["self_type"])
                named = inner["trait"] and (inner["trait"]["path"] or not owner.isidentifier())
                return (
                    f"<{owner} as {self.path(inner['trait'])}>::{inner['name']}"
                    if named
                    else f"{owner}::{inner['name']}"
                )
        raise ValueError(f"cannot spell {described}")

    def bounds(self, bounds: list[Json]) -> str:
        def bound(one: Json) -> str:
            if "outlives" in one:
                return self.lifetime(one["outlives"])
            trait = one["trait_bound"]
            return ("?" if trait["modifier"] == "maybe" else "") + self.path(trait["trait"])

        return " + ".join(bound(one) for one in bounds if "use" not in one)

    def generics(self, *sets: Json) -> tuple[list[str], str]:
        """The declarations of the parameters, lifetimes first, and the `where` clause."""
        declared, predicates = [], []
        for parameter in (parameter for one in sets for parameter in one["params"]):
            name, ((kind, inner),) = parameter["name"], parameter["kind"].items()
            if kind == "const":
                declared.append(f"const {name}: {self.type(inner['type'])}")
            elif kind == "lifetime":
                declared.append(name)
            elif not inner["is_synthetic"]:
                declared.append(f"{name}: {self.bounds(inner['bounds'])}")
        for predicate in (predicate for one in sets for predicate in one["where_predicates"]):
            if bound := predicate.get("bound_predicate"):
                predicates.append(f"{self.type(bound['type'])}: {self.bounds(bound['bounds'])}")
        declared.sort(key=lambda text: not text.startswith("'"))
        return declared, f" where {', '.join(predicates)}" if predicates else ""


def angle(parts: list[str]) -> str:
    return f"<{', '.join(parts)}>" if parts else ""


def names(declared: list[str], *, lifetimes: bool = False) -> list[str]:
    every = [text.removeprefix("const ").split(":")[0] for text in declared]
    return [name for name in every if lifetimes or not name.startswith("'")]


def call(spell: Speller, path: str, function: Json, *outer: Json, extra: tuple[str, ...] = ()) -> str:
    """A function of the same signature, which passes its arguments on."""
    declared, where = spell.generics(*outer, function["generics"])
    inputs = function["sig"]["inputs"]
    typed = [f"a{index}: {spell.type(ty)}" for index, (_, ty) in enumerate(inputs)]
    if inputs and inputs[0][0] == "self" and inputs[0][1].get("borrowed_ref", {"lifetime": "none"})["lifetime"] is None:
        typed[0], spell.elided = typed[0].replace("&", "&'this", 1), "'this"
        declared.insert(0, "'this")
    try:
        returns = spell.returns(function["sig"]["output"])
    finally:
        spell.elided = "'_"
    if "'this" not in returns and "'this" in declared:
        typed[0] = typed[0].replace("'this", "")
        declared.remove("'this")
    own = names(spell.generics(function["generics"])[0])
    body = f"{path}{'::' * bool(own)}{angle(own)}({', '.join(f'a{index}' for index in range(len(inputs)))})"
    qualifiers = "const " * function["header"]["is_const"] + "unsafe " * function["header"]["is_unsafe"]
    return f"{qualifiers}fn CHECK{angle([*declared, *extra])}({', '.join(typed)}){returns}{where} {{ {body} }}"


def pattern(spell: Speller, path: str, item: Json, shape: Any) -> str:
    """A match arm that names a struct's or a variant's public fields, with their types."""
    ((kind, inner),) = (shape if isinstance(shape, dict) else dict[str, Any](tuple=[])).items()
    numbers = inner if kind == "tuple" else inner["fields"]
    fields = [field for field in spell.crate.visible(numbers) if field["visibility"] in ("public", "default")]
    is_open = len(fields) < len(numbers) or "non_exhaustive" in str(item["attrs"])
    bound = [f"{field['name']}: f{index}" for index, field in enumerate(fields)] + [".."] * is_open
    uses = [f"let _: [&{spell.type(field['inner']['struct_field'])}; 1] = [f{i}];" for i, field in enumerate(fields)]
    return f"{path} {{ {', '.join(bound)} }} => {{ {' '.join(uses)} }}"


def shape_check(spell: Speller, path: str, item: Json) -> str:
    kind, inner = kind_of(item)
    if kind == "struct":
        arms = [pattern(spell, path, item, inner["kind"])]
    else:
        variants = spell.crate.visible(inner["variants"])
        arms = [pattern(spell, f"{path}::{one['name']}", one, one["inner"]["variant"]["kind"]) for one in variants]
        is_open = "non_exhaustive" in str(item["attrs"]) or len(variants) < len(inner["variants"])
        arms += ["_ => {}"] * (is_open or not variants)
    declared, where = spell.generics(inner["generics"])
    this = path + angle(names(declared, lifetimes=True))
    return f"fn CHECK{angle(declared)}(a: &{this}){where} {{ match a {{ {' '.join(arms)} }} }}"


def own_implementation(spell: Speller, path: str, trait: Json) -> str:
    """A user's type with only what the trait requires, unless it is sealed or builds on more than markers."""
    members = spell.crate.visible(trait["items"])
    supertraits = [bound for bound in spell.bounds(trait["bounds"]).split(" + ") if bound]
    is_plain = all("function" in member["inner"] for member in members) and not trait["generics"]["params"]
    if not is_plain or len(members) < len(trait["items"]) or set(supertraits) - MARKERS:
        return ""
    methods = []
    for member in members:
        function = member["inner"]["function"]
        if not function["has_body"]:
            declared, where = spell.generics(function["generics"])
            typed = ", ".join(f"{name}: {spell.type(ty)}" for name, ty in function["sig"]["inputs"])
            returns = spell.returns(function["sig"]["output"])
            # `impl Trait` needs some type, and the traits here all take a slice.
            body = "&[][..]" if returns.startswith(" -> impl") else "todo!()"
            methods.append(f"fn {member['name']}{angle(declared)}({typed}){returns}{where} {{ {body} }}")
    return f"struct Own; impl {path} for Own {{ {' '.join(methods)} }}"


class Writer:
    def __init__(self, interface: Interface) -> None:
        self.interface = interface
        self.written: set[tuple[int, int]] = set()

    def checks(self, key: Key) -> Iterator[str]:
        crate, item = self.interface.definitions[key]
        path, spell = self.interface.name(key), Speller(self.interface, crate)
        kind, inner = kind_of(item)
        match kind:
            case "function":
                yield from attempt(path, call, spell, path, inner)
            case "constant" | "static":
                yield f"fn CHECK() {{ let _: &{spell.type(inner['type'])} = &{path}; }}"
            case "type_alias":
                declared, _ = spell.generics(inner["generics"])
                alias = path + angle(names(declared, lifetimes=True))
                yield f"fn CHECK{angle(declared)}(a: {alias}) -> {spell.type(inner['type'])} {{ a }}"
            case "struct" | "enum":
                yield from attempt(path, shape_check, spell, path, item)
                yield from self.implementations(crate, inner["impls"])
            case "trait":
                spell.this = "This"
                this = path + angle(names(spell.generics(inner["generics"])[0], lifetimes=True))
                for member in crate.visible(inner["items"]):
                    yield from self.member(spell, f"<This as {this}>", member, inner["generics"], f"This: {this}")
                yield from self.implementations(crate, inner["implementations"])
                yield from attempt(f"a user's {path}", own_implementation, Speller(self.interface, crate), path, inner)

    def member(self, spell: Speller, owner: str, member: Json, generics: Json, *extra: str) -> Iterator[str]:
        (kind, inner), path = kind_of(member), f"{owner}::{member['name']}"
        if kind == "function":
            yield from attempt(path, call, spell, path, inner, generics, extra=extra)
            return
        declared, where = spell.generics(generics)
        use = f"let _: {spell.type(inner['type'])} = {path};" if kind == "assoc_const" else f"let _: &{path};"
        yield f"fn CHECK{angle([*declared, *extra])}(){where} {{ {use} }}"

    def implementations(self, crate: Crate, numbers: list[int]) -> Iterator[str]:
        plain: dict[str, list[str]] = {}
        for item in crate.visible(numbers):
            block, identity = item["inner"]["impl"], (id(crate), item["id"])
            if block["blanket_impl"] or block["is_negative"] or identity in self.written:
                continue
            self.written.add(identity)
            spell = Speller(self.interface, crate)
            try:
                spell.this = spell.type(block["for"])
                declared, where = spell.generics(block["generics"])
                members = crate.visible(block["items"])
                if not block["trait"]:
                    for member in (member for member in members if member["visibility"] == "public"):
                        yield from self.member(spell, f"<{spell.this}>", member, block["generics"])
                    continue
                if crate.key(block["trait"]["id"])[-1] in UNNAMEABLE_TRAITS | INCIDENTAL_TRAITS | {"Drop"}:
                    continue
                types = [(one["name"], one["inner"]["assoc_type"]) for one in members if "assoc_type" in one["inner"]]
                trait = spell.path(block["trait"], *(f"{name} = {spell.type(ty['type'])}" for name, ty in types))
            except PrivateError:
                continue
            if declared or "'_" in spell.this + trait or "&" in spell.this + trait:
                yield generic_implementation(spell.this, trait, declared, where)
            else:
                plain.setdefault(spell.this, []).append(trait)
        for this, traits in plain.items():
            yield f"implements!({this}: {' + '.join(traits)});"


def generic_implementation(this: str, trait: str, declared: list[str], where: str) -> str:
    trait, this = (text.replace("'_", "'static").replace("& ", "&'static ") for text in (trait, this))
    need = f"fn need{angle([*declared, f'This: ?Sized + {trait}'])}(){where} {{}}"
    return f"fn CHECK{angle(declared)}(){where} {{ {need} need::{angle([*names(declared), this])}(); }}"


def attempt(path: str, write: Any, *arguments: Any, **options: Any) -> Iterator[str]:
    try:
        yield write(*arguments, **options)
    except PrivateError as private:
        print(f"left out {path}, whose signature names {private}", file=sys.stderr)


def main() -> None:
    interface = Interface(Path(sys.argv[1]))
    writer = Writer(interface)
    print(HEADER)
    for key, paths in sorted(interface.paths.items(), key=lambda pair: pair[1]):
        checks = writer.checks(key) if key in interface.definitions else ()
        print(f"mod {paths[0].removeprefix('bittile::').replace('::', '_')}_{key[0]} {{")
        print(f"use {{{', '.join(f'{path} as _' for path in paths)}}};")
        for index, check in enumerate(filter(None, checks)):
            print(check.replace("CHECK", f"f{index}"))
        print("}\n")


if __name__ == "__main__":
    main()
