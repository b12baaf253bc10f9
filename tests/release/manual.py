"""What the manual shows of the surface, and which breaks of it the changelog explains."""

import re
from dataclasses import dataclass

_FOR_CONTRIBUTORS = {"architecture", "performance", "contributors", "extending", "new-work"}


@dataclass(frozen=True, order=True)
class Break:
    subject: str
    what: str
    name: str = ""  # of what changed in the subject, by which the changelog calls it

    def __str__(self):
        names = " and ".join(f"`{each}`" for each in (name_of_subject(self.subject), self.name) if each)
        return f"{self.subject}: {self.what} (an item that explains it names {names})"


def read_manual(root):
    """The code of the users' pages, and the definitions that those pages link to in place of listing them."""
    pages = [page for page in (root / "README.md", *root.glob("docs/**/*.md")) if page.stem not in _FOR_CONTRIBUTORS]
    links = r"\]\(([\w./-]+(?:\.proto|values\.yaml))\)"
    linked = [page.parent / link for page in pages for link in re.findall(links, page.read_text())]
    return "\n".join([*(_code_in(page.read_text()) for page in pages), *(path.read_text() for path in linked)])


def shown(surface, manual):
    """What a subject needs goes with it, shown or not, since a caller meets that either way."""
    words = set(map(_plain, re.findall(r"[\w-]+", manual)))

    def is_shown(fact):
        choice = re.fullmatch(r"[^:]*=([a-z][\w.]*)", fact)
        return words.issuperset(map(_plain, [*path_of(fact), *(re.findall(r"\w+", choice[1]) if choice else ())]))

    def is_named(name):
        """After one route, the manual may give only the last part of another."""
        parent, slash, last = name.rpartition("/")
        return _names(manual, name) or (parent and slash + last in manual.split() and _names(manual, parent))

    def has(subject):
        name = name_of_subject(subject)
        return words.issuperset(name.split()) if subject.startswith("command") else is_named(name)

    return {
        subject: {fact for fact in facts if fact.startswith("needs:") or _is_of_the_subject(fact) or is_shown(fact)}
        for subject, facts in surface.items()
        if has(subject)
    }


def breaks(old, new):
    found = [Break(subject, "it is gone") for subject in old.keys() - new.keys()]
    for subject in old.keys() & new.keys():
        # What a new object needs is no break, though a string could stand in its place before.
        known = {"", *(fact.partition(":")[0] for fact in old[subject] if not fact.endswith((":string", ":null")))}
        left = {path[:end] for path in map(path_of, new[subject]) for end in range(len(path) + 1)}
        for fact in old[subject] - new[subject]:
            path = path_of(fact)
            # A field may get a type, or become optional in protobuf, which sends the same bytes.
            is_refined = (fact.endswith(":any") and path in left) or f"{fact}?" in new[subject]
            if not (fact.startswith("needs:") or is_refined):
                # The changelog names the outermost field that is gone.
                name = next((x for end, x in enumerate(path, 1) if path[:end] not in left), "".join(path[-1:]))
                found.append(Break(subject, f"{fact} is gone", name))
        needs = [fact.removeprefix("needs:") for fact in new[subject] - old[subject] if fact.startswith("needs:")]
        needs = [name for name in needs if name.rpartition(".")[0] in known]
        found += [Break(subject, f"it now needs {name}", "".join(path_of(name)[-1:])) for name in needs]
    return sorted(found)


def unexplained(found, changelog):
    """Those that no item under "Breaks" of the section "Unreleased" names, in backticks."""
    items = re.split(r"\n(?=[-*] |\| )", _section(_section(changelog, "## Unreleased"), "### Breaks"))
    codes = list(map(_code_in, items))
    return [
        each
        for each in found
        if not any(code and _names(code, name_of_subject(each.subject)) and _names(code, each.name) for code in codes)
    ]


def name_of_subject(subject):
    """As a reader would write it. Subjects such as "metrics" have none."""
    kind, _, rest = subject.partition(" ")
    if kind.isupper():
        return rest.split()[0]
    if kind == "command":
        return rest.removeprefix("substrate ")
    return rest.removesuffix("()").rpartition(".")[2] if kind in ("python", "message", "enum", "service") else ""


def path_of(fact):
    """The names in a fact, outermost first: those of `data[].id:string` are data and id."""
    if _is_of_the_subject(fact):
        return ()
    path = re.match(r"[^:=@!(]*", re.sub(r"^(needs:)?(header/|query/)?", "", fact))[0]
    return tuple(re.findall(r"[\w-]+", path))


def _plain(name):
    """The manual gives a flag and its key once, and a metric without the prefix of its table."""
    return re.sub(r"^_+|^substrate_(bridge_)?|_total$", "", name.replace("-", "_"))


def _is_of_the_subject(fact):
    """Who may call it, what it is derived from, or how it is called."""
    return re.match(r"from:|is:|async$|__\w+__$", fact)


def _names(text, name):
    """A route's parameter may be spelt in any way: {name}, NAME or an example."""
    pattern = re.sub(r"\\{.*?\\}", r"[^\\s/]+", re.escape(name))
    start = "" if name.startswith("/") else r"(?<![\w-])"
    return not name or bool(re.search(rf"{start}{pattern}(?![\w/-])", text))


def _code_in(markdown):
    return "\n".join(block or span for block, span in re.findall(r"```(.*?)```|`([^`]+)`", markdown, re.DOTALL))


def _section(markdown, heading):
    level = heading.index(" ")
    found = re.search(rf"^{heading}[ \t]*$(.*?)(?=^#{{1,{level}}} |\Z)", markdown, re.MULTILINE | re.DOTALL)
    return found[1] if found else ""
