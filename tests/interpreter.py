"""Spares Triton's interpreter work that has no effect, and that takes half of its time."""

from dataclasses import replace

from triton.runtime import interpreter


def skip_idle_work(patch):
    builder = interpreter.interpreter_builder
    # It repeats each integer operation in 64 bits for an assertion, which it drops unless `debug` is set.
    patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=builder.options.debug))

    # It patches triton.language again for each call of a device function. The patches last until the launch ends.
    patch_language, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once_for_a_module(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch_language(function)
        return scopes[function.__module__]

    def launch_and_forget(*arguments, **keywords):
        try:
            return launch(*arguments, **keywords)
        finally:
            scopes.clear()

    patch.setattr(interpreter, "_patch_lang", patch_once_for_a_module)
    patch.setattr(interpreter.GridExecutor, "__call__", launch_and_forget)
