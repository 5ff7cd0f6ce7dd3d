import time

import pytest
import sqlalchemy as sa

import fedcomp as fc
from fedcomp.tables import Schema, stores
from fedcomp.tables.database import without_secrets
from tests.tables.postgres import PASSWORD, postgres
from tests.tables.saving import saved
from tests.tables.support import PATIENTS, assert_is_patients, counts, described, numbers


@pytest.fixture(scope="module")
def server():
    with postgres() as url:
        yield url


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/site.db"
    return request.getfixturevalue("server")


def execute(url, *statements):
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
        for statement in statements:
            connection.exec_driver_sql(statement)


def test_a_table_or_view_gives_what_a_file_gives(url):
    PATIENTS.to_sql("Ward's list", sa.create_engine(url, poolclass=sa.NullPool), index=False)
    execute(url, """CREATE VIEW chosen AS SELECT * FROM "Ward's list" """)
    assert_is_patients(f"{url}#Ward's list")
    assert_is_patients(f"{url}#chosen")


def test_postgresqls_own_types(server):
    execute(
        server,
        "CREATE SCHEMA trial",
        "CREATE TYPE arm AS ENUM ('placebo', 'drug')",
        "CREATE TABLE trial.t (arm arm, dose numeric, r real, died bool, day date, n bigint)",
        "INSERT INTO trial.t VALUES ('drug', 1.250, 0.1, true, '1970-01-05', 9007199254740993)",
        "INSERT INTO trial.t VALUES ('placebo', NULL, NULL, false, NULL, 1)",
    )
    data = f"{server}#trial.t"
    assert described(data)["arm"]["levels"] == ["placebo", "drug"]
    found = [numbers(data, name) for name in ("dose", "r", "died", "day")]
    assert found == [[1.25, None], [0.1, None], [1, 0], [4, None]]
    spec = fc.to_type({"n": fc.TensorType("int64", [None])})
    assert fc.open_source(data).read(spec, "")[0].tolist() == [2**53 + 1, 1]


def test_no_text_of_the_analysts_enters_a_query(url):
    execute(url, "CREATE TABLE offered (x integer)", "INSERT INTO offered VALUES (1), (2)")
    sent = []

    def listen(connection, cursor, statement, parameters, *_):
        sent.append(f"{statement} {parameters}")

    sa.event.listen(sa.Engine, "before_cursor_execute", listen)
    try:
        schema = {"sheet": "analyst", "columns": {"analyst": {"from": "x", "missing": ["analyst"]}}}
        assert numbers(f"{url}#offered", "analyst", schema) == [1, 2]
        with pytest.raises(fc.FormatError, match="has no column"):
            numbers(f"{url}#offered", 'x" FROM analyst; --')
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", listen)
    assert any("offered" in text for text in sent) and not any("analyst" in text for text in sent)


def test_a_change_is_noticed_and_another_order_is_no_change(url, monkeypatch):
    monkeypatch.setattr(stores, "_PATIENCE", 0)
    execute(url, "CREATE TABLE live (x integer)", "INSERT INTO live VALUES (1), (2)")
    opened = fc.open_source(f"{url}#live")

    def values():
        time.sleep(0.001)
        return opened.reader(Schema()).numbers("x").tolist()

    assert values() == [1, 2]
    execute(url, "DELETE FROM live", "INSERT INTO live VALUES (2), (1)")
    assert values() == [1, 2]
    execute(url, "INSERT INTO live VALUES (3)")
    assert values() == [2, 1, 3]


def test_errors_name_the_cause_and_never_the_password(server, tmp_path):
    for data, message in [
        (f"{server}#absent", "no such table"),
        (server, "Name the table too"),
        (server.replace(PASSWORD, f"{PASSWORD}!") + "#t", "password authentication failed"),
        (server.replace("postgresql+psycopg", "nosuch") + "#t", "not a URL that SQLAlchemy knows"),
        (server.replace("postgresql+psycopg", "mysql+pymysql") + "#t", "driver, pymysql"),
    ]:
        with pytest.raises(fc.FedcompError, match=message) as caught:
            numbers(data, "x")
        assert PASSWORD not in str(caught.value)
    with pytest.raises(FileNotFoundError):
        fc.open_source(f"sqlite:///{tmp_path}/absent.db#t")


@pytest.mark.parametrize(
    "address",
    ["pg://u:a#b?c@host/db#t", "pg://host/db?password=a@b#t", "pg://u:p@host/db?sslpassword=x#t"],
)
def test_a_password_is_cut_wherever_it_stands(address):
    assert without_secrets(address) == "pg://host/db#t"


def test_null_is_not_the_word_none_and_the_sessions_time_zone_is_no_change(server, monkeypatch):
    execute(
        server,
        "CREATE TABLE kept (note text, seen timestamptz, code numeric(18), stay interval)",
        "INSERT INTO kept VALUES (NULL, '2020-01-01 23:30Z', 900000000000000001, '30 hours')",
        "INSERT INTO kept VALUES ('a', NULL, 900000000000000002, NULL)",
    )
    data = f"{server}#kept"
    assert len(counts(data, "code")) == 2 and numbers(data, "stay") == [1.25, None]
    before = fc.open_source(data).fingerprint()
    monkeypatch.setenv("PGTZ", "Asia/Tokyo")
    assert fc.open_source(data).fingerprint() == before
    execute(server, "UPDATE kept SET note = 'None' WHERE note IS NULL")
    assert fc.open_source(data).fingerprint() != before


def test_a_database_with_no_declared_encoding(server):
    engine = sa.create_engine(server, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        connection.exec_driver_sql("CREATE DATABASE old ENCODING 'SQL_ASCII' TEMPLATE template0")
    url = server.removesuffix("postgres") + "old"
    execute(f"{url}?client_encoding=utf8", "CREATE TABLE t AS SELECT 'Zürich'::text AS city")
    assert counts(f"{url}#t", "city") == {"Zürich": 1}


@pytest.mark.parametrize("name", ["my%20data", "a?b", "a@b c"])
def test_a_sqlite_files_path_is_no_url(tmp_path, name):
    assert_is_patients(saved(PATIENTS, tmp_path, "sqlite", name))
