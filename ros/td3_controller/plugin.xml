<library path="td3_controller">
  <class name="td3_controller/PolicyController" type="td3_controller::PolicyController"
         base_class_type="controller_interface::ControllerInterface">
    <description>Runs a td3 policy behind its safety guard.</description>
  </class>
</library>
