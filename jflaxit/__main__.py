from jflaxit.cli import app

app(prog_name="jflaxit")
