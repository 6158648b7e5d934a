from tfquant.sharing import shared


def test_the_last_to_leave_restores_what_the_first_found():
    setting = ["off"]

    @shared
    def switched_on():
        before, setting[0] = setting[0], "on"
        yield
        setting[0] = before

    first, second = switched_on(), switched_on()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)  # Threads need not leave in the order in which they came.
    assert setting == ["on"]
    second.__exit__(None, None, None)
    assert setting == ["off"]
