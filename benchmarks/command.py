"""What the benchmarks' command lines share: their help, and the choice of scenarios by name."""

import argparse
import gc
import inspect

from benchmarks import servers


def parser_for(description, scenarios=()):
    """Scenarios are functions. `options.scenarios` has those that were named, or else all of them."""
    by_name = {each.__name__: each for each in scenarios}
    methods = "\n\n".join(f"{name}: {inspect.getdoc(each)}" for name, each in by_name.items() if each.__doc__)
    parser = argparse.ArgumentParser(
        description=description, epilog=methods, formatter_class=argparse.RawDescriptionHelpFormatter
    )

    def scenario(name):
        if name not in by_name:
            raise argparse.ArgumentTypeError(f"there is no {name}; there are {', '.join(by_name)}")
        return by_name[name]

    if scenarios:
        parser.add_argument("scenarios", nargs="*", type=scenario, default=scenarios, help=", ".join(by_name))
    return parser


def announced(scenarios):
    """Yields each, once its name is printed."""
    print(servers.hardware())
    gc.freeze()  # or the client would pause to walk all that it has imported
    for scenario in scenarios:
        print(f"\n{scenario.__name__}", flush=True)
        yield scenario
