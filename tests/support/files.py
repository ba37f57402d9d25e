"""Helpers that damage files."""


def write_zeros(path, offset, byte_count):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(bytes(byte_count))
