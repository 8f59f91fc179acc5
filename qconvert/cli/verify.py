import click


@click.command()
def verify() -> None:
    raise NotImplementedError
