"""A Cortex predictor, which is given the arguments that it names."""


class PythonPredictor:
    def __init__(self, config):
        self.decimals = config["decimals"]

    def predict(self, payload, query_params):
        celsius = payload["celsius"]
        if query_params.get("to") == "kelvin":
            return {"kelvin": round(celsius + 273.15, self.decimals)}
        return {"fahrenheit": round(celsius * 1.8 + 32, self.decimals)}
