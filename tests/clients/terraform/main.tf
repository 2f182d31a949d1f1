# A team's module, as it would be for AWS. Only the environment's variables name rehost.

variable "release" { type = string }
variable "image" { type = string }
variable "archive" { type = string }
variable "environment" { type = map(string) }
variable "min_capacity" { type = number }
variable "tags" { type = map(string) }

provider "aws" {}

resource "aws_sagemaker_model" "churn" {
  name               = "churn-${var.release}"
  execution_role_arn = "arn:aws:iam::123456789012:role/any"
  tags               = var.tags

  primary_container {
    image          = var.image
    model_data_url = var.archive
    environment    = var.environment
  }
}

resource "aws_sagemaker_endpoint_configuration" "churn" {
  name_prefix = "churn-"
  tags        = var.tags

  production_variants {
    variant_name           = "main"
    model_name             = aws_sagemaker_model.churn.name
    instance_type          = "ml.m5.large"
    initial_instance_count = 1
  }

  lifecycle {
    create_before_destroy = true
  }
}

resource "aws_sagemaker_endpoint" "churn" {
  name                 = "churn"
  endpoint_config_name = aws_sagemaker_endpoint_configuration.churn.name
  tags                 = var.tags

  deployment_config {
    blue_green_update_policy {
      traffic_routing_configuration {
        type                     = "CANARY"
        wait_interval_in_seconds = 5

        canary_size {
          type  = "CAPACITY_PERCENT"
          value = 50
        }
      }
    }
  }
}

resource "aws_appautoscaling_target" "churn" {
  service_namespace  = "sagemaker"
  resource_id        = "endpoint/${aws_sagemaker_endpoint.churn.name}/variant/main"
  scalable_dimension = "sagemaker:variant:DesiredInstanceCount"
  min_capacity       = var.min_capacity
  max_capacity       = 2
  tags               = var.tags
}

resource "aws_appautoscaling_policy" "churn" {
  name               = "churn-by-requests"
  policy_type        = "TargetTrackingScaling"
  service_namespace  = aws_appautoscaling_target.churn.service_namespace
  resource_id        = aws_appautoscaling_target.churn.resource_id
  scalable_dimension = aws_appautoscaling_target.churn.scalable_dimension

  target_tracking_scaling_policy_configuration {
    target_value = 6000

    predefined_metric_specification {
      predefined_metric_type = "SageMakerVariantInvocationsPerInstance"
    }
  }
}
