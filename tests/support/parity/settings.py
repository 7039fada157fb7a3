"""A case's settings, which remember whether the test has looked at them."""

_REQUIRED = object()


class Settings:
    """One section of a case's entry in its index.

    A value counts as read once it is fetched, required or ignored. Fetching a section, listing its names or asking
    whether it has one reads nothing, so an unknown setting stays unread at any depth.
    """

    def __init__(self, values, path=(), read=None):
        self._values, self._path, self._read = values, path, set() if read is None else read

    def __contains__(self, name):
        return name in self._values

    def __iter__(self):
        return iter(self._values)

    def __len__(self):
        return len(self._values)

    def __getitem__(self, name):
        if name not in self:
            raise KeyError(self._label(name))
        value, path = self._values[name], (*self._path, name)
        self._read.add(path)
        return Settings(value, path, self._read) if isinstance(value, dict) else value

    def get(self, name, default=None):
        return self[name] if name in self._values else default

    def section(self, name):
        """The section `name`, which is empty if it is absent or null."""
        found = self.get(name)
        assert found is None or isinstance(found, Settings), f"{self._label(name)} is {found!r}, not a section"
        return found or Settings({}, (*self._path, name), self._read)

    def renamed(self, **names):
        """Keyword arguments from `ours="theirs"`. An absent setting is left out, so that our default is tested."""
        return {ours: self[theirs] for ours, theirs in names.items() if theirs in self}

    def one_of(self, name, known, default=_REQUIRED):
        """The value of `name`, which must be among the `known` ones."""
        value = self[name] if default is _REQUIRED else self.get(name, default)
        assert value in known, f"{self._label(name)} is {value!r}, and this test knows only {list(known)}"
        return value

    def require(self, **expected):
        """Assert the value of each of these settings that the case has: a size, or the only form that is supported."""
        for name, value in expected.items():
            if name in self:
                given = self[name]
                assert _plain(given) == _plain(value), f"{self._label(name)} is {given!r}, and this test has {value!r}"

    def ignore(self, *names, because):
        """Declare that these settings, such as "memory.memory_size", cannot change what the test compares.

        Naming a section does not cover the settings in it.
        """
        assert because
        self._read.update((*self._path, *name.split(".")) for name in names)

    def unread(self):
        """The dotted names of the settings that are not accounted for."""
        names = []
        for name, value in self._values.items():
            path = (*self._path, name)
            if isinstance(value, dict) and value:
                names += Settings(value, path, self._read).unread()
            elif path not in self._read:
                names.append(self._label(name))
        return names

    def _label(self, name):
        return ".".join((*self._path, name))


def inside(section, names):
    """The dotted names of settings in `section`, and of the section itself for when it is empty or null."""
    return (section, *(f"{section}.{name}" for name in names))


def _plain(value):
    """JSON has no tuples."""
    return [_plain(part) for part in value] if isinstance(value, list | tuple) else value
