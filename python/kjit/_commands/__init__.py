"""The commands that need text, the model hub, HTTP or torchrun. All others run natively."""

from kjit import _core, _hub, _ranks
from kjit._commands import generate, measure, serve


def run(options: _core.Options) -> int:
    """Returns the exit status."""
    if options.name in ("generate", "perplexity", "serve", "quantize") and _ranks.is_launched():
        options.ranks, options.device = _ranks.join_launch(None if options.cpu else options.device)
    if options.name == "serve":
        return serve.run(options)
    _hub.resolve_names(options)
    if options.name == "generate" and not options.has_tokens:
        return generate.run(options)
    if options.name == "perplexity":
        return measure.perplexity(options)
    if options.name == "quantize" and options.calibration is not None:
        measure.add_calibration(options)
    if options.name == "corpus build":
        measure.add_corpus_prompts(options)
    return options.run()
