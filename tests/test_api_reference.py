import inspect
from annotationlib import Format

import generate_api


def find_undocumented(function):
    docstring = generate_api.parse_docstring(function)
    signature = inspect.signature(function, annotation_format=Format.STRING)
    documented = {item.arg_name.lstrip("*") for item in docstring.params}
    missing = (set(signature.parameters) - {"self", "cls"}) ^ documented
    summary = docstring.short_description or ""
    has_result = docstring.returns or summary.startswith(("Returns", "Yields"))
    if signature.return_annotation != "None" and not has_result:
        missing.add("result")
    return missing if summary else {"summary"}


def test_generated_reference_is_current():
    pages = generate_api.render_pages()
    stale = [path.name for path, text in pages.items() if path.read_text("utf-8") != text]
    assert not stale, "run `make api`"


def test_public_names_document_their_arguments_fields_and_results():
    missing = {}
    for page in generate_api.collect_pages().values():
        for name, member in page.members.items():
            if not isinstance(member, type):
                missing[name] = find_undocumented(member)
                continue
            descriptions = generate_api.get_field_descriptions(member)
            missing[name] = generate_api.get_fields(member).keys() - descriptions.keys()
            if not generate_api.parse_docstring(member).short_description:
                missing[name].add("summary")
            for method_name, function, is_property in generate_api.iter_methods(member):
                optional = {"result"} if is_property else set()
                missing[f"{name}.{method_name}"] = find_undocumented(function) - optional
    assert {name: items for name, items in missing.items() if items} == {}
