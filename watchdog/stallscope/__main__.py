from stallscope.cli.main import app

app(prog_name="stallscope")
